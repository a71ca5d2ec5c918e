import sys

from truetune.engine.mesh.worker import main

main(int(sys.argv[1]))

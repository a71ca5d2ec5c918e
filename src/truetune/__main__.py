from truetune.cli import main

raise SystemExit(main())

"""Layouts over several torch devices. Each device has a process, and none of them has a loop."""

"""What every other package leans on: logs, safe writes, limits, the launcher's variables and the hub."""

"""What the kernel says: processes, mounts, directories, kernel locks and the boot."""

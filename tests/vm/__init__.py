from support import IN_GUEST

if not IN_GUEST:
    raise ImportError("these tests change the system they run on: use `make test-vm`")

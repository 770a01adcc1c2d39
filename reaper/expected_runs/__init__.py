"""Jobs that should run regularly, by `expect_every` in a rule or by `reaper run --expect-every`."""

# Prometheus alert rules for the reaper's metrics_file.
groups:
  - name: reaper
    rules:
      - alert: ReaperStaleLock
        expr: reaper_locks{state=~"stale|failed"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A lock in {{ $labels.watch }} cannot be read or removed, so its job may not run. See `reaper status`."
      - alert: ReaperJobOverdue
        expr: reaper_job_overdue == 1
        labels: {severity: critical}
        annotations:
          summary: "The job of {{ $labels.lock }} has not succeeded as often as it should. See `reaper status`."
      - alert: ReaperCrashLoop
        expr: reaper_locks{state="crash-loop"} > 0
        labels: {severity: critical}
        annotations:
          summary: "A job in {{ $labels.watch }} keeps crashing, so its lock stays. See `reaper status`."
      - alert: ReaperSilentHost
        expr: reaper_silent_host_locks > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} is silent, and holds locks in {{ $labels.watch }}. See `reaper status --hosts`."
      - alert: ReaperBlind
        expr: reaper_blind_watches > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A watched directory is missing or hung. See `reaper check`."
      - alert: ReaperNotSweeping
        expr: time() - reaper_last_sweep_timestamp_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.watch }} has not been swept for 10 minutes. See `systemctl status reaper`."
      - alert: ReaperLongHeldLock
        expr: reaper_long_held_locks > 0
        labels: {severity: warning}
        annotations:
          summary: "A lock in {{ $labels.watch }} has been held for long, so its job may hang. See `reaper status`."
      - alert: ReaperStuckLock
        expr: reaper_stuck_locks > 0
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "A lock or a STOP file in {{ $labels.watch }} will not go by itself. See `reaper status`."
      - alert: ReaperPaused
        expr: reaper_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A pause has stopped reaping in {{ $labels.watch }} for an hour."
      - alert: ReaperJobsCrashing
        expr: sum without (reason) (increase(reaper_reaps_total[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Jobs in {{ $labels.watch }} keep leaving their locks behind. See `journalctl -t reaper`."

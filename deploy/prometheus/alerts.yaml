# For a scrape job named `stagewatch`. Every server reports the same runs and workers, so the rules
# take the `max` over servers and fire once.
groups:
  - name: stagewatch
    rules:
      - alert: StagewatchDown
        expr: absent(up{job="stagewatch"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Stagewatch server answers. Jobs train on, but a hang or crash is not restarted.

      - alert: StagewatchServerErrors
        expr: sum(rate(stagewatch_request_seconds_count{status=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The server keeps answering with errors. Check its log and its database.

      - alert: StagewatchRunStalled
        expr: max by (run, name) (stagewatch_run_stalled) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} has stalled. See `stagewatch report {{ $labels.run }}`."

      - alert: StagewatchRunRestarting
        expr: max by (run, name) (stagewatch_run_attempt - min_over_time(stagewatch_run_attempt[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} keeps restarting. See `stagewatch status {{ $labels.run }}`."

      - alert: StagewatchRunSlower
        expr: >-
          max by (run, name) (avg_over_time(stagewatch_run_tokens_per_second[15m]))
          < 0.7 * max by (run, name) (avg_over_time(stagewatch_run_tokens_per_second[1h] offset 1h))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has lost over 30% of its throughput. Look for a slow rank."

      - alert: StagewatchRunFailed
        expr: max(stagewatch_runs{state="failed"}) > max(stagewatch_runs{state="failed"} offset 15m)
        labels: {severity: critical}
        annotations:
          summary: A run has failed. See `stagewatch runs`.

      - alert: StagewatchWorkerLost
        expr: >-
          max(stagewatch_workers{state="offline"})
          > max(stagewatch_workers{state="offline"} offset 30m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker has gone offline. See `stagewatch workers`.

      - alert: StagewatchHostQuarantined
        expr: max(stagewatch_quarantined_hosts) > 0
        labels: {severity: warning}
        annotations:
          summary: A host was blamed for repeated faults. See `stagewatch workers`.

      - alert: StagewatchQueueStuck
        expr: max(stagewatch_runs{state="queued"}) > 0 and max(stagewatch_slots{state="busy"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Runs are queued while nothing runs. `stagewatch status RUN` says why.

      - alert: StagewatchWebhooksStuck
        expr: max(stagewatch_webhook_messages_pending) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Notifications are not being delivered. See `stagewatch webhooks`.

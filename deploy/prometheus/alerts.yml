# Every process of the service reports the whole installation, so `max` gives one alert however
# many are scraped. Give each installation a job of its own, with a name that starts with "efface".
groups:
  - name: efface
    rules:
      - alert: EffaceUnreachable
        expr: max by (job) (up{job=~"efface.*"}) == 0 or absent(up{job=~"efface.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Efface gives no metrics, so no other alert can fire.
          description: Check the service, Postgres and the token that Prometheus uses.

      - alert: EffaceWatermarkStalled
        expr: >
          max by (job) (efface_oldest_unerased_seconds) > 300
          and max by (job) (changes(efface_cascade_watermark[5m])) == 0
        labels: {severity: critical}
        annotations:
          summary: An erasure has waited {{ $value | humanizeDuration }} for a store.
          description: Its data is unreadable but not erased. `efface status` names the store.

      - alert: EffaceSchedulerDown
        expr: max by (job) (efface_scheduler_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No scheduler is running.
          description: No retry, scheduled batch or routine scrub runs without one. Start it.

      - alert: EffaceBrokerFailing
        expr: max by (job) (efface_broker_failing) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The scheduler cannot reach the broker.
          description: No worker is notified of pending work. Check the broker and `broker_url`.

      # Healthy workers send no heartbeat during either outage above.
      - alert: EffaceStoreDown
        expr: >
          max by (job, store) (efface_store_up) == 0
          unless on (job) (
            max by (job) (efface_scheduler_up) == 0 or max by (job) (efface_broker_failing) == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The worker of {{ $labels.store }} does not answer.
          description: No erasure can finish without it. Check the worker and the broker.

      - alert: EffaceStoreFailing
        expr: max by (job, store) (efface_store_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The work of {{ $labels.store }} ends in errors.
          description: It is retried for ever. `efface status` shows the last error.

      - alert: EffaceScrubDeadlineMissed
        expr: >
          max by (job) (efface_oldest_unscrubbed_seconds)
          > min by (job) (efface_scrub_deadline_seconds)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Forgotten data or its keys are still on disk after {{ $value | humanizeDuration }}.
          description: "`efface status` lists the residue, and how to remove it."

      - alert: EffaceLegalDeadlineNear
        expr: max by (job) (efface_legal_clocks_due_soon) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Unerased requests that are due within a week: {{ $value }}."
          description: The dashboard lists them. Clear what holds them, or record an extension.

      - alert: EffaceLegalDeadlineMissed
        expr: max by (job) (efface_legal_clocks_overdue) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Unerased requests that are past their legal deadline: {{ $value }}."
          description: The dashboard lists them. Tell your privacy officer.

      - alert: EffaceAuditFindings
        expr: >
          max by (job, store) (efface_store_audit_findings) > 0
          unless max by (job, store) (efface_store_forgotten_people) > 0
        labels: {severity: critical}
        annotations:
          summary: The last audit found {{ $labels.store }} at odds with the registry.
          description: "`efface audit` says how, and `efface audit --repair` repairs it."

      - alert: EffaceForgottenPeopleFound
        expr: max by (job, store) (efface_store_forgotten_people) > 0
        labels: {severity: critical}
        annotations:
          summary: "Forgotten people in {{ $labels.store }}: {{ $value }}."
          description: "`efface stores reapply {{ $labels.store }}` erases them."

      - alert: EffaceKeyringHasNoSecondCopy
        expr: max by (job) (efface_keyring_second_copy) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The keyring has no second copy. If its disk is lost, so is every record.
          description: Run `efface keyring backup DIR`, with DIR on another disk.

      - alert: EffaceKeyringDamaged
        expr: max by (job, store) (efface_keyring_verified) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The file of {{ $labels.store }} is missing, damaged or unverified.
          description: Its worker needs another instance or a backup to copy. Run `efface doctor`.

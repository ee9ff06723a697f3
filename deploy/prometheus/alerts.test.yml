# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: One process down is no outage, but all of them down is
    interval: 1m
    input_series:
      - {series: 'up{job="efface",instance="a"}', values: 0x20}
      - {series: 'up{job="efface",instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 11m, alertname: EffaceUnreachable}
      - eval_time: 13m
        alertname: EffaceUnreachable
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations: &unreachable
              summary: Efface gives no metrics, so no other alert can fire.
              description: Check the service, Postgres and the token that Prometheus uses.

  - name: A missing scrape job is an outage
    interval: 1m
    input_series:
      - {series: 'up{job="node"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: EffaceUnreachable
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: *unreachable}

  - name: A watermark is stalled only while it stands still and a request waits
    interval: 1m
    input_series:
      # Idle for ten minutes, working off a long queue for ten, then stuck.
      - {series: 'efface_cascade_watermark{job="efface"}', values: 7x9 8+100x9 908x10}
      - {series: 'efface_oldest_unerased_seconds{job="efface"}', values: 0x9 400x9 420+60x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: EffaceWatermarkStalled}
      - {eval_time: 19m, alertname: EffaceWatermarkStalled}
      - eval_time: 26m
        alertname: EffaceWatermarkStalled
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations:
              summary: An erasure has waited 13m 0s for a store.
              description: Its data is unreadable but not erased. `efface status` names the store.

  - name: A restart is no alert, and a store that stays down is one however many report it
    interval: 1m
    input_series:
      - {series: 'efface_store_up{job="efface",instance="a",store="primary"}', values: 1x10}
      - series: 'efface_store_up{job="efface",instance="a",store="inverted_index"}'
        values: 1 0 1 1 0x6
      - series: 'efface_store_up{job="efface",instance="b",store="inverted_index"}'
        values: 1 0 1 1 0x6
    alert_rule_test:
      - {eval_time: 1m, alertname: EffaceStoreDown}
      - eval_time: 7m
        alertname: EffaceStoreDown
        exp_alerts:
          - exp_labels: {job: efface, store: inverted_index, severity: critical}
            exp_annotations:
              summary: The worker of inverted_index does not answer.
              description: No erasure can finish without it. Check the worker and the broker.

  - name: A scheduler or broker outage is one alert, and suppresses only its own job's stores
    interval: 1m
    input_series:
      - {series: 'efface_scheduler_up{job="efface"}', values: 0x4 1x15}
      - {series: 'efface_broker_failing{job="efface"}', values: 0x4 1x4 0x10}
      - {series: 'efface_store_up{job="efface",store="primary"}', values: 0x4 1x15}
      - {series: 'efface_store_up{job="efface",store="keyring"}', values: 0x10 1x9}
      - {series: 'efface_scheduler_up{job="efface-eu"}', values: 1x20}
      - {series: 'efface_store_up{job="efface-eu",store="crm"}', values: 0x4 1x15}
    alert_rule_test:
      - eval_time: 3m
        alertname: EffaceSchedulerDown
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations:
              summary: No scheduler is running.
              description: No retry, scheduled batch or routine scrub runs without one. Start it.
      - eval_time: 3m
        alertname: EffaceStoreDown
        exp_alerts:
          - exp_labels: {job: efface-eu, store: crm, severity: critical}
            exp_annotations:
              summary: The worker of crm does not answer.
              description: No erasure can finish without it. Check the worker and the broker.
      - eval_time: 8m
        alertname: EffaceBrokerFailing
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations:
              summary: The scheduler cannot reach the broker.
              description: No worker is notified of pending work. Check the broker and `broker_url`.
      - {eval_time: 8m, alertname: EffaceSchedulerDown}
      - {eval_time: 8m, alertname: EffaceStoreDown}
      - {eval_time: 10m, alertname: EffaceStoreDown}
      - {eval_time: 10m, alertname: EffaceBrokerFailing}

  - name: A store that keeps failing
    interval: 1m
    input_series:
      - {series: 'efface_store_failing{job="efface",store="crm"}', values: 1 1 1 0 1x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: EffaceStoreFailing}
      - eval_time: 10m
        alertname: EffaceStoreFailing
        exp_alerts:
          - exp_labels: {job: efface, store: crm, severity: warning}
            exp_annotations:
              summary: The work of crm ends in errors.
              description: It is retried for ever. `efface status` shows the last error.

  - name: The scrub deadline is the configured one
    interval: 1m
    input_series:
      - {series: 'efface_oldest_unscrubbed_seconds{job="efface"}', values: 0+60x20}
      - {series: 'efface_scrub_deadline_seconds{job="efface"}', values: 600x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: EffaceScrubDeadlineMissed}
      - eval_time: 12m
        alertname: EffaceScrubDeadlineMissed
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations:
              summary: Forgotten data or its keys are still on disk after 12m 0s.
              description: "`efface status` lists the residue, and how to remove it."

  - name: Legal deadlines, but not for a late request that is erased at once
    interval: 1m
    input_series:
      - {series: 'efface_legal_clocks_due_soon{job="efface"}', values: 1 0 2x30}
      - {series: 'efface_legal_clocks_overdue{job="efface"}', values: 1 0x18 1x12}
    alert_rule_test:
      - {eval_time: 0m, alertname: EffaceLegalDeadlineNear}
      - {eval_time: 0m, alertname: EffaceLegalDeadlineMissed}
      - {eval_time: 18m, alertname: EffaceLegalDeadlineMissed}
      - eval_time: 18m
        alertname: EffaceLegalDeadlineNear
        exp_alerts:
          - exp_labels: {job: efface, severity: warning}
            exp_annotations:
              summary: "Unerased requests that are due within a week: 2."
              description: The dashboard lists them. Clear what holds them, or record an extension.
      - eval_time: 26m
        alertname: EffaceLegalDeadlineMissed
        exp_alerts:
          - exp_labels: {job: efface, severity: critical}
            exp_annotations:
              summary: "Unerased requests that are past their legal deadline: 1."
              description: The dashboard lists them. Tell your privacy officer.

  - name: Audit findings, until they are repaired
    interval: 1m
    input_series:
      - series: 'efface_store_audit_findings{job="efface",store="embedding_cache"}'
        values: 0 1 1 0
    alert_rule_test:
      - {eval_time: 0m, alertname: EffaceAuditFindings}
      - eval_time: 1m
        alertname: EffaceAuditFindings
        exp_alerts:
          - exp_labels: {job: efface, store: embedding_cache, severity: critical}
            exp_annotations:
              summary: The last audit found embedding_cache at odds with the registry.
              description: "`efface audit` says how, and `efface audit --repair` repairs it."
      - {eval_time: 3m, alertname: EffaceAuditFindings}

  - name: Forgotten people in a connected store, until they are erased again
    interval: 1m
    input_series:
      - {series: 'efface_store_forgotten_people{job="efface",store="shop"}', values: 0 3 3 0}
      - {series: 'efface_store_audit_findings{job="efface",store="shop"}', values: 0 1 1 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: EffaceForgottenPeopleFound}
      - eval_time: 1m
        alertname: EffaceForgottenPeopleFound
        exp_alerts:
          - exp_labels: {job: efface, store: shop, severity: critical}
            exp_annotations:
              summary: "Forgotten people in shop: 3."
              description: "`efface stores reapply shop` erases them."
      - {eval_time: 1m, alertname: EffaceAuditFindings}
      - {eval_time: 3m, alertname: EffaceForgottenPeopleFound}

  - name: A keyring without a second copy, until it is backed up
    interval: 1m
    input_series:
      - {series: 'efface_keyring_second_copy{job="efface",instance="a"}', values: 0x20 1x5}
      - {series: 'efface_keyring_second_copy{job="efface",instance="b"}', values: 0x20 1x5}
    alert_rule_test:
      - {eval_time: 14m, alertname: EffaceKeyringHasNoSecondCopy}
      - eval_time: 16m
        alertname: EffaceKeyringHasNoSecondCopy
        exp_alerts:
          - exp_labels: {job: efface, severity: warning}
            exp_annotations:
              summary: The keyring has no second copy. If its disk is lost, so is every record.
              description: Run `efface keyring backup DIR`, with DIR on another disk.
      - {eval_time: 22m, alertname: EffaceKeyringHasNoSecondCopy}

  - name: A keyring instance that stays unverified, but not one that is repaired
    interval: 1m
    input_series:
      - {series: 'efface_keyring_verified{job="efface",store="keyring"}', values: 1 0x3 1x15}
      - {series: 'efface_keyring_verified{job="efface",store="keyring-2"}', values: 1 0x19}
    alert_rule_test:
      - {eval_time: 4m, alertname: EffaceKeyringDamaged}
      - eval_time: 12m
        alertname: EffaceKeyringDamaged
        exp_alerts:
          - exp_labels: {job: efface, store: keyring-2, severity: critical}
            exp_annotations:
              summary: The file of keyring-2 is missing, damaged or unverified.
              description: Its worker needs another instance or a backup to copy. Run `efface doctor`.

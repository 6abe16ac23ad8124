# Prometheus rules. They expect the scrape job to be called ckptd.
groups:
  - name: ckptd
    rules:
      - alert: CkptdDown
        expr: up{job="ckptd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: See its log, as with journalctl -u ckptd.

      - alert: CkptdCatalogUnavailable
        expr: ckptd_catalog_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its catalog"
          description: See that etcd has a quorum, and that this node reaches it.

      - alert: CkptdStoreTroubled
        expr: max by (job) (ckptd_nodes_down + ckptd_store_troubles) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node is down or takes no saves
          description: ckpt doctor names it.

      - alert: CkptdCopiesLacking
        expr: max by (job) (ckptd_checkpoints_lacking_copies) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} checkpoints lack sound copies"
          description: ckpt doctor lists them, and ckpt verify says what is damaged.

      - alert: CkptdDamageFound
        expr: increase(ckptd_failures_total{cause="corrupt", stage=~"scrub|slot"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has found bytes that do not match their digests"
          description: ckpt doctor lists the checkpoints that are damaged. If it lists none, suspect the network.

      - alert: CkptdSavesFailing
        expr: increase(ckptd_failures_total{stage="save", cause!="cancelled"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Saves on {{ $labels.instance }} fail as {{ $labels.cause }}"
          description: Its log has each save's id and reason.

      - alert: CkptdDiskFilling
        # With a working archive, full disks are normal.
        expr: ckptd_disk_free_bytes / ckptd_disk_size_bytes < 0.1 unless on (instance) ckptd_archive_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is over 90% full"
          description: Remove checkpoints with ckpt rm, or lower keep_last.

      - alert: CkptdDiskUnsound
        expr: ckptd_disk_sound == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.directory }} on {{ $labels.instance }} is away or failing"
          description: ckpt disks says why, and what is not whole.

      - alert: CkptdArchiveBehind
        expr: min by (job) (ckptd_archive_up) == 0 or max by (job) (ckptd_archive_lag_seconds) > 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The archive cannot be used, or is more than six hours behind
          description: ckpt doctor says why.

      - alert: CkptdLinksWaiting
        expr: min_over_time(ckptd_links_waiting[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Clients have waited for lanes on {{ $labels.instance }} for 15 minutes"
          description: Raise --lanes if the disks have time to spare; otherwise add a node.

      # A run that has ended looks the same as one that is stuck, so this clears after six hours.
      # Narrow it to the runs that matter, and fit it to how often they save.
      - alert: CkptdRunNotSaving
        expr: >
          3600 < min by (run) (ckptd_run_checkpoint_age_seconds) < 6 * 3600
          and min by (run) (resets(ckptd_run_checkpoint_age_seconds[12h])) > 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.run }} has not saved for {{ $value | humanizeDuration }}"
          description: See whether its job still runs.

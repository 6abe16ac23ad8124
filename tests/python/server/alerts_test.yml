# For "promtool test rules": each alert fires for the one series that is ill.
rule_files: [../../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="ckptd", instance="ill"}', values: 0x200}
      - {series: 'up{job="ckptd", instance="well"}', values: 1x200}
      - {series: 'ckptd_catalog_up{instance="ill"}', values: 0x200}
      - {series: 'ckptd_catalog_up{instance="well"}', values: 1x200}
      - {series: 'ckptd_nodes_down{job="ill"}', values: 1x200}
      - {series: 'ckptd_store_troubles{job="ill"}', values: 0x200}
      - {series: 'ckptd_nodes_down{job="well"}', values: 0x200}
      - {series: 'ckptd_store_troubles{job="well"}', values: 0x200}
      - {series: 'ckptd_checkpoints_lacking_copies{job="ill"}', values: 2x200}
      - {series: 'ckptd_checkpoints_lacking_copies{job="well"}', values: 0x170 5x10 0x20}
      - {series: 'ckptd_failures_total{instance="ill", stage="scrub", cause="corrupt"}', values: 0x180 1x20}
      - {series: 'ckptd_failures_total{instance="well", stage="scrub", cause="corrupt"}', values: 1x200}
      - {series: 'ckptd_failures_total{instance="ill", stage="save", cause="no_space"}', values: 0+1x200}
      - {series: 'ckptd_failures_total{instance="well", stage="save", cause="cancelled"}', values: 0+1x200}
      - {series: 'ckptd_disk_size_bytes{instance="ill"}', values: 100x200}
      - {series: 'ckptd_disk_free_bytes{instance="ill"}', values: 9x200}
      - {series: 'ckptd_disk_size_bytes{instance="well"}', values: 100x200}
      - {series: 'ckptd_disk_free_bytes{instance="well"}', values: 11x200}
      - {series: 'ckptd_disk_sound{instance="ill"}', values: 0x200}
      - {series: 'ckptd_disk_sound{instance="well"}', values: 1x200}
      - {series: 'ckptd_archive_up{job="ill"}', values: 0x200}
      - {series: 'ckptd_archive_up{job="well"}', values: 1x200}
      - {series: 'ckptd_archive_lag_seconds{job="well"}', values: 600x200}
      - {series: 'ckptd_links_waiting{instance="ill"}', values: 3x200}
      - {series: 'ckptd_links_waiting{instance="well"}', values: 0x190 3x10}
      - {series: 'ckptd_run_checkpoint_age_seconds{run="ill"}', values: 0+60x9 0+60x9 0+60x180}
      - {series: 'ckptd_run_checkpoint_age_seconds{run="pushed-once"}', values: 0+60x200}
      - {series: 'ckptd_run_checkpoint_age_seconds{run="well"}', values: 0+60x79 0+60x79 0+60x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="CkptdDown"}', value: 1}
          - {labels: '{alertname="CkptdCatalogUnavailable"}', value: 1}
          - {labels: '{alertname="CkptdStoreTroubled"}', value: 1}
          - {labels: '{alertname="CkptdCopiesLacking"}', value: 1}
          - {labels: '{alertname="CkptdDamageFound"}', value: 1}
          - {labels: '{alertname="CkptdSavesFailing"}', value: 1}
          - {labels: '{alertname="CkptdDiskFilling"}', value: 1}
          - {labels: '{alertname="CkptdDiskUnsound"}', value: 1}
          - {labels: '{alertname="CkptdArchiveBehind"}', value: 1}
          - {labels: '{alertname="CkptdLinksWaiting"}', value: 1}
          - {labels: '{alertname="CkptdRunNotSaving"}', value: 1}
      - expr: ALERTS{alertstate="firing", instance!="ill", job!="ill", run!="ill"}
        eval_time: 200m
        exp_samples: []

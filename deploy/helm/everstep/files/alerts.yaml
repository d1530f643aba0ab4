# Every replica exports the same series, so each rule takes their maximum. docs/alerts.md says what to do.
groups:
  - name: everstep
    rules:
      # The reference pass of DPO and KTO makes no steps, and may take hours.
      - record: everstep:job_training
        expr: >-
          max by (namespace, job_id, job_name) (everstep_job_info{state=~"running|recovering"})
          unless max by (namespace, job_id, job_name) (changes(everstep_job_reference_answers[5m])) > 0

      # A cause has no series before its first fault, so a job starts from 0.
      - record: everstep:job_unplanned_faults
        expr: >-
          sum by (namespace, job_id, job_name) (
            max by (namespace, job_id, job_name, cause) (everstep_job_faults_total{cause!="preempted"})
          ) or 0 * max by (namespace, job_id, job_name) (everstep_job_info)

      - alert: EverstepJobStalled
        expr: >-
          max by (namespace, job_id, job_name) (everstep_job_step)
          == max by (namespace, job_id, job_name) (everstep_job_step offset 5m)
          and everstep:job_training
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} holds devices, but stays at step {{ $value }}."

      - alert: EverstepJobStopped
        expr: max by (namespace, job_id, job_name) (everstep_job_stopped_seconds) > 120
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} stopped training unasked {{ $value | humanizeDuration }} ago."

      - alert: EverstepRestartLoop
        expr: everstep:job_unplanned_faults - min_over_time(everstep:job_unplanned_faults[30m]) >= 5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} had {{ $value }} faults in 30 minutes."

      - alert: EverstepCheckpointOld
        expr: >-
          max by (namespace, job_id, job_name) (everstep_job_checkpoint_age_seconds) > 3600
          and everstep:job_training
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has had no checkpoint for {{ $value | humanizeDuration }}."

      - alert: EverstepGoodputLow
        expr: max by (namespace, job_id, job_name) (everstep_job_goodput_ratio) < 0.8 and everstep:job_training
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has spent only {{ $value | humanizePercentage }} of its time on new steps."

      - alert: EverstepCommunicationHigh
        expr: >-
          max by (namespace, job_id, job_name) (
            sum without (part) (everstep_job_step_part_seconds{part="communication"})
            / sum without (part) (everstep_job_step_part_seconds)
          ) > 0.3 and everstep:job_training
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} spends {{ $value | humanizePercentage }} of a step on communication."

      - alert: EverstepDeviceQuarantined
        expr: max by (namespace) (everstep_devices{state="quarantined"}) > 0
        for: 2m  # a drill's quarantine is lifted at once
        labels: {severity: warning}
        annotations:
          summary: "Devices in quarantine: {{ $value }}."

      - alert: EverstepServiceAbsent
        expr: absent(everstep_queue_depth)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No service gives metrics, so no other alert can fire.

# For `promtool test rules`. Job a is in trouble, and the others only look like it. Pods x and y are two replicas.
rule_files: [../../deploy/helm/everstep/files/alerts.yaml]
tests:
  - name: a job stalls, while one advances, one waits in the queue and one scores its reference
    interval: 1m
    input_series:
      - {series: 'everstep_job_step{pod="x", job_id="a", job_name="tutor"}', values: 7x10 stale}
      - {series: 'everstep_job_step{pod="y", job_id="a", job_name="tutor"}', values: _x8 7x20}
      - {series: 'everstep_job_info{job_id="a", job_name="tutor", state="running"}', values: 1x30}
      - {series: 'everstep_job_step{job_id="b"}', values: 0+1x30}
      - {series: 'everstep_job_info{job_id="b", state="running"}', values: 1x30}
      - {series: 'everstep_job_step{job_id="c"}', values: 7x30}
      - {series: 'everstep_job_info{job_id="c", state="queued"}', values: 1x30}
      - {series: 'everstep_job_reference_answers{job_id="a", job_name="tutor"}', values: 90x30}
      - {series: 'everstep_job_step{job_id="d"}', values: 0x30}
      - {series: 'everstep_job_reference_answers{job_id="d"}', values: 0+50x30}
      - {series: 'everstep_job_info{job_id="d", state="running"}', values: 1x30}
    alert_rule_test:
      - {alertname: EverstepJobStalled, eval_time: 14m}
      - alertname: EverstepJobStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: a, job_name: tutor}
            exp_annotations: {summary: "tutor holds devices, but stays at step 7."}

  - name: a job stops unasked, and another trains again within two minutes
    interval: 1m
    input_series:
      - {series: 'everstep_job_stopped_seconds{pod="x", job_id="a", job_name="tutor"}', values: 0+60x10}
      - {series: 'everstep_job_stopped_seconds{pod="y", job_id="a", job_name="tutor"}', values: 0+60x10}
      - {series: 'everstep_job_stopped_seconds{job_id="b"}', values: 0 60 stale}
    alert_rule_test:
      - {alertname: EverstepJobStopped, eval_time: 2m}
      - alertname: EverstepJobStopped
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: a, job_name: tutor}
            exp_annotations: {summary: tutor stopped training unasked 3m 0s ago.}

  - name: faults count once, from the first of each cause, and preemptions do not
    interval: 1m
    input_series:
      - {series: 'everstep_job_info{job_id="a", job_name="tutor", state="recovering"}', values: 1x60}
      - {series: 'everstep_job_faults_total{job_id="a", job_name="tutor", cause="crash"}', values: _ _ 1 2 3 4x55}
      - {series: 'everstep_job_faults_total{job_id="a", job_name="tutor", cause="hang"}', values: _x8 1x52}
      - {series: 'everstep_job_faults_total{pod="x", job_id="b", cause="crash"}', values: 0 1 2 3x57}
      - {series: 'everstep_job_faults_total{pod="y", job_id="b", cause="crash"}', values: 0 1 2 3x57}
      - {series: 'everstep_job_faults_total{job_id="c", cause="preempted"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: EverstepRestartLoop, eval_time: 7m}
      - alertname: EverstepRestartLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job_id: a, job_name: tutor}
            exp_annotations: {summary: tutor had 5 faults in 30 minutes.}
      - {alertname: EverstepRestartLoop, eval_time: 45m}

  - name: a checkpoint is old, but not for a job that waits or one that saves
    interval: 1m
    input_series:
      - {series: 'everstep_job_checkpoint_age_seconds{job_id="a", job_name="tutor"}', values: 0+60x100}
      - {series: 'everstep_job_info{job_id="a", job_name="tutor", state="running"}', values: 1x100}
      - {series: 'everstep_job_checkpoint_age_seconds{job_id="b"}', values: 0+60x100}
      - {series: 'everstep_job_info{job_id="b", state="queued"}', values: 1x100}
      - {series: 'everstep_job_checkpoint_age_seconds{job_id="c"}', values: 1800x100}
      - {series: 'everstep_job_info{job_id="c", state="running"}', values: 1x100}
    alert_rule_test:
      - {alertname: EverstepCheckpointOld, eval_time: 60m}
      - alertname: EverstepCheckpointOld
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: a, job_name: tutor}
            exp_annotations: {summary: tutor has had no checkpoint for 1h 40m 0s.}

  - name: goodput is low
    interval: 1m
    input_series:
      - {series: 'everstep_job_goodput_ratio{pod="x", job_id="a", job_name="tutor"}', values: 0.5x40}
      - {series: 'everstep_job_goodput_ratio{pod="y", job_id="a", job_name="tutor"}', values: 0.5x40}
      - {series: 'everstep_job_info{job_id="a", job_name="tutor", state="running"}', values: 1x40}
      - {series: 'everstep_job_goodput_ratio{job_id="b"}', values: 0.85x40}
      - {series: 'everstep_job_info{job_id="b", state="running"}', values: 1x40}
    alert_rule_test:
      - {alertname: EverstepGoodputLow, eval_time: 25m}
      - alertname: EverstepGoodputLow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: a, job_name: tutor}
            exp_annotations: {summary: tutor has spent only 50% of its time on new steps.}

  - name: communication takes 40% of one job's step, and 25% of another's
    interval: 1m
    input_series:
      - {series: 'everstep_job_step_part_seconds{job_id="a", job_name="tutor", part="communication"}', values: 2x20}
      - {series: 'everstep_job_step_part_seconds{job_id="a", job_name="tutor", part="compute"}', values: 3x20}
      - {series: 'everstep_job_info{job_id="a", job_name="tutor", state="running"}', values: 1x20}
      - {series: 'everstep_job_step_part_seconds{pod="x", job_id="b", part="communication"}', values: 1x20}
      - {series: 'everstep_job_step_part_seconds{pod="x", job_id="b", part="compute"}', values: 3x20}
      - {series: 'everstep_job_step_part_seconds{pod="y", job_id="b", part="communication"}', values: 1x20}
      - {series: 'everstep_job_step_part_seconds{pod="y", job_id="b", part="compute"}', values: 3x20}
      - {series: 'everstep_job_info{job_id="b", state="running"}', values: 1x20}
    alert_rule_test:
      - alertname: EverstepCommunicationHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: a, job_name: tutor}
            exp_annotations: {summary: tutor spends 40% of a step on communication.}

  - name: a device is quarantined
    interval: 1m
    input_series:
      - {series: 'everstep_devices{pod="x", namespace="training", state="quarantined"}', values: 0x5 1x5}
      - {series: 'everstep_devices{pod="y", namespace="training", state="quarantined"}', values: 0x5 1x5}
      - {series: 'everstep_devices{pod="x", namespace="training", state="idle"}', values: 8x10}
    alert_rule_test:
      - {alertname: EverstepDeviceQuarantined, eval_time: 5m}
      - alertname: EverstepDeviceQuarantined
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: training}
            exp_annotations: {summary: "Devices in quarantine: 1."}

  - name: one service goes, and then the other
    interval: 1m
    input_series:
      - {series: 'everstep_queue_depth{pod="x"}', values: 0 stale}
      - {series: 'everstep_queue_depth{pod="y"}', values: 0x10 stale}
    alert_rule_test:
      - {alertname: EverstepServiceAbsent, eval_time: 10m}
      - alertname: EverstepServiceAbsent
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No service gives metrics, so no other alert can fire."}

groups:
  - name: gpuwarden.recording
    rules:
      - record: instance:gpu_busy_seconds:mean_rate5m
        expr: avg without (gpu, uuid) (rate(gpu_busy_seconds_total[5m]))
      - record: instance:gpu_energy_joules:rate5m
        expr: sum without (gpu, uuid) (rate(gpu_energy_joules_total[5m]))

      # A rate of GPU-seconds is a number of GPUs.
      - record: state:gpu_state_seconds:rate5m
        expr: sum by (cluster, state) (rate(gpu_state_seconds_total[5m]))
      - record: team_state:gpu_team_seconds:rate5m
        expr: sum by (cluster, team, state) (rate(gpu_team_seconds_total[5m]))

      # An idle stretch is added whole when it reaches idle.after, so a short range would overstate it.
      - record: team:gpu_team_idle_per_held:ratio_rate1d
        expr: |
          sum by (cluster, team) (rate(gpu_team_idle_seconds_total[1d]))
          / (sum by (cluster, team) (rate(gpu_team_seconds_total[1d])) > 0)
      - record: cluster:gpu_idle_per_held:ratio_rate1d
        expr: |
          sum by (cluster) (rate(gpu_team_idle_seconds_total[1d]))
          / (sum by (cluster) (rate(gpu_team_seconds_total[1d])) > 0)

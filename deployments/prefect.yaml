# Run `prefect deploy --all` in this folder. The paths assume a worker on this machine.
name: prefect-spot

# The flows are installed with the package, so there is no code to fetch.
pull: []

deployments:
  - name: nightly
    entrypoint: prefect_spot_flows.scheduled.daily_etl
    description: Yesterday's sailings, from a made-up ferry timetable.
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    parameters:
      source: "{{ $PWD }}/data"
      sql: SELECT pier, departs, seats FROM source WHERE weekday = dayname(DATE '{day}')
      destination: "{{ $PWD }}/output/sailings/day={day}"
      partition_by: pier
    work_pool:
      name: spot
      job_variables:
        env:
          PREFECT_SPOT_POOL: "{{ $PWD }}/pools/etl.yaml"

  - name: files
    entrypoint: prefect_spot_flows.file_batch.batch
    description: Sorts each file.
    parameters:
      source: "{{ $PWD }}/data/*.csv"
      command: sort -o {output} {input}
      output: "{{ $PWD }}/output/sorted/{name}"
    work_pool:
      name: spot
      job_variables:
        env:
          PREFECT_SPOT_POOL: "{{ $PWD }}/pools/batch.yaml"

  - name: sweep
    entrypoint: prefect_spot_flows.sweep.flow.training
    description: A hyperparameter sweep on scikit-learn's digits.
    parameters:
      destination: "{{ $PWD }}/output/model"
    work_pool:
      name: spot
      job_variables:
        env:
          PREFECT_SPOT_POOL: "{{ $PWD }}/pools/training.yaml"

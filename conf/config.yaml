defaults:
  - schema
  - model: smollm2-135m
  - model@reference: null
  - data: null
  - task: null
  - protocol: default
  - collator: auto
  - chunk: auto
  - precision: auto
  - parallel: data
  - objective: sft
  - logger: none
  - override hydra/job_logging: none
  - _self_

hydra:
  hydra_logging:
    formatters:
      simple:
        format: "%(message)s"
    handlers:
      console:
        stream: ext://sys.stderr  # stdout is for results
    root:
      level: WARNING  # at INFO, each request to the Hub would get a line
    loggers:
      hydra_plugins:  # what a launcher submits
        level: INFO

program: train.py
name: digits
method: bayes
run_cap: 40
metric:
  name: val_loss
  goal: minimize
  target: 0.05
parameters:
  lr:
    distribution: log_uniform_values
    min: 1e-4
    max: 0.1
  layers:
    min: 1
    max: 4
  augment:
    values: [true, false]
  optimizer:
    parameters:
      name:
        values:
          - adam
          - sgd
  epochs:
    value: 9
early_terminate:
  type: hyperband
  min_iter: 3
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --seed
  - 7
  - ${args}

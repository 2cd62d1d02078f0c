# RML's perturbations and temperature, chosen without labels. For your data, add data.path=FILE.
job: ../jobs/digits.yaml
search: optuna
trials: 16
space:
  method.p: {low: 0, high: 1}
  method.r: {low: 0, high: 1}
  method.sigma: {low: 0.2, high: 1.2}
  method.temperature: {low: 0.1, high: 1, log: true}

# The settings of RML that most often improve on its default, chosen without labels.
# For your data, add data.path=FILE method.n_clusters=N.
job: ../jobs/digits.yaml
search: random
trials: 12
space:
  method.sigma: {low: 0.3, high: 1.2, log: true}
  method.temperature: {low: 0.15, high: 1, log: true}
  method.neighbour_share: {low: 0.1, high: 0.9}
  method.input_share: [null, 0, 0.5]

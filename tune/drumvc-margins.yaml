# DRUMVC's margins and indirect positives, chosen without labels, on digits with half of the pairing hidden.
# For your own unpaired data, add data.path=FILE simulate.aligned=1.
job:
  method: {name: drumvc}
  data: {path: "builtin:digits"}
  simulate: {aligned: 0.5}
search: random
trials: 12
early_stopping: true
space:
  method.a: {low: 0, high: 0.4}
  method.margin_factor: {low: 0.5, high: 1.5}
  method.beta: {low: 0.1, high: 4, log: true}
  method.k: {low: 1, high: 10, integer: true}

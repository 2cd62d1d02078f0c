# λ, the weight of L_RML beside one head, by accuracy on a validation split, with half of the training labels wrong.
# For your own noisy labels, add data.path=FILE simulate.label_noise=0.
job:
  method: {name: rml-classifier, folds: 0}
  data: {path: "builtin:digits"}
  simulate: {label_noise: 0.5}
search: grid
seeds: 2
objective: val/acc
space:
  method.rml_weight: [0, 0.1, 1, 10, 100, 1000]

# RML's classifier on Cora with half of the training labels wrong.
# Below 30% noise the paper uses rml_weight: 1.
method:
  name: rml-classifier
  preset: paper
  objective: mce
  rml_weight: 1000
  p: 0.25
  r: 0.25
data:
  path: data/Cora.mat
  views: [coracites, coracontent]
  holdout: 0.3
simulate:
  label_noise: 0.5
train:
  steps: 500

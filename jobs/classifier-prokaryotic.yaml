# RML's classifier on Prokaryotic with half of the training labels wrong.
# Below 30% noise the paper uses rml_weight: 1.
method:
  name: rml-classifier
  preset: paper
  objective: mce
  rml_weight: 1000
  p: 0.5
  r: 0.5
  scaling: [none, minmax, minmax]
data:
  path: data/prokaryotic.mat
  views: [gene_repert, proteome_comp, text]
  holdout: 0.3
simulate:
  label_noise: 0.5
train:
  steps: 1000

# RML on Cifar100 with the paper's values: 50,000 rows; views of 512, 1024 and 2048 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: rml
  preset: paper
  n_clusters: 100
  p: 0.25
  r: 0.25
data:
  path: data/cifar100.mat
train:
  steps: 10000

# RML on Cora with the paper's values: 2,708 rows; views of 2708 and 1433 columns.
method:
  name: rml
  preset: paper
  n_clusters: 7
  p: 0.25
  r: 0.25
data:
  path: data/Cora.mat
  views: [coracites, coracontent]
train:
  steps: 500

# RML on Prokaryotic with the paper's values: 551 rows; views of 393, 3 and 438 columns.
method:
  name: rml
  preset: paper
  n_clusters: 4
  p: 0.5
  r: 0.5
  scaling: [none, minmax, minmax]
data:
  path: data/prokaryotic.mat
  views: [gene_repert, proteome_comp, text]
train:
  steps: 1000

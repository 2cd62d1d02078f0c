# DRUMVC on Scene15, half aligned: 4,485 rows; views of 20 and 59 columns.
# For the incomplete protocol add simulate.aligned=1 simulate.complete=0.5.
method:
  name: drumvc
data:
  path: data/Scene15.mat
  views: [0, 1]
simulate:
  aligned: 0.5

job: {data: {path: "builtin:digits", max_rows: 200}, train: {steps: 3}, tracking: {enabled: false}}
search: grid
parallel: 1
space: {method.name: [rml, drumvc]}

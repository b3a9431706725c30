name: piqa
data:
  path: hf:baber/piqa
  split: validation
prompt: "Question: {{ goal }}\nAnswer:"
choices: [sol1, sol2]
answer: label
answer_is: index
shot_split: train
spare_shot: true

name: arc_challenge
data:
  path: hf:allenai/ai2_arc
  config: ARC-Challenge
  split: test
prompt: "Question: {{ question }}\nAnswer:"
choices: choices.text
answer: "{{ choices.label.index(answerKey | trim) }}"
answer_is: index
shot_split: train

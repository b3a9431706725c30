name: openbookqa
data:
  path: hf:allenai/openbookqa
  config: main
  split: test
prompt: "{{ question_stem }}"
choices: choices.text
answer: "{{ choices.label.index(answerKey | trim) }}"
answer_is: index
shot_split: train

name: winogrande
data:
  path: hf:allenai/winogrande
  config: winogrande_xl
  split: validation
prompt: "{{ sentence.partition('_')[0] }}"
choices: [option1, option2]
target: "{{ sentence.partition('_')[2] | trim }}"
answer: answer
answer_is: number
shot_split: train
spare_shot: true

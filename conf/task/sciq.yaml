name: sciq
data:
  path: hf:allenai/sciq
  split: test
prompt: "{{ support.lstrip() }}\nQuestion: {{ question }}\nAnswer:"
choices: [distractor1, distractor2, distractor3, correct_answer]
answer: "{{ 3 }}"
answer_is: index
shot_split: train

name: boolq
data:
  path: hf:aps/super_glue
  config: boolq
  split: validation
prompt: "{{ passage }}\nQuestion: {{ question }}?\nAnswer:"
choices: "{{ ['no', 'yes'] }}"
# SuperGLUE's copy has a `label` of 0 or 1, and the original an `answer` of true or false.
answer: "{{ label if label is defined else {'false': 0, 'true': 1}[answer | lower] }}"
answer_is: index
shot_split: train
spare_shot: true

name: copa
data:
  path: hf:aps/super_glue
  config: copa
  split: validation
prompt: "{{ premise.strip()[:-1] }} {{ {'cause': 'because', 'effect': 'therefore'}[question] }}"
# With the delimiter this makes two spaces, as in lm-eval.
choices:
  - " {{ choice1[:1] | lower }}{{ choice1[1:] }}"
  - " {{ choice2[:1] | lower }}{{ choice2[1:] }}"
answer: label
answer_is: index
shot_split: train
spare_shot: true

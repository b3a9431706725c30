name: mmlu
data:
  path: hf:cais/mmlu
  config: all
  split: test
  group_by: subject
description: "The following are multiple choice questions (with answers) about {{ subject | replace('_', ' ') }}.\n\n"
prompt: |-
  {{ question.strip() }}
  A. {{ choices[0] }}
  B. {{ choices[1] }}
  C. {{ choices[2] }}
  D. {{ choices[3] }}
  Answer:
choices: "{{ ['A', 'B', 'C', 'D'] }}"
answer: answer
answer_is: index
shot_split: dev
shots_by: subject

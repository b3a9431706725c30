name: hellaswag
data:
  path: hf:Rowan/hellaswag
  split: validation
# The filters remove WikiHow's bracketed markers.
prompt: |-
  {{ (activity_label ~ ': ' ~ ctx_a ~ ' ' ~ ctx_b.capitalize())
     | trim | replace(' [title]', '. ') | regex_replace('\\[.*?\\]', '') | replace('  ', ' ') }}
choices: |-
  {{ endings | map('trim') | map('replace', ' [title]', '. ')
     | map('regex_replace', '\\[.*?\\]', '') | map('replace', '  ', ' ') | list }}
answer: label
answer_is: index
shot_split: train
spare_shot: true

name: lambada_openai
data:
  path: hf:EleutherAI/lambada_openai
  config: default
  split: test
prompt: "{{ text.rpartition(' ')[0] }}"
target: " {{ text.rpartition(' ')[2] }}"
delimiter: ""
shot_delimiter: " "

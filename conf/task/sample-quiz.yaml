name: sample-quiz
data:
  path: seqtool:sample-quiz.jsonl
  group_by: topic
prompt: "Question: {{ question }}\nAnswer:"
choices: options
answer: answer

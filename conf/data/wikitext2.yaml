path: hf:Salesforce/wikitext
name: wikitext2
config: wikitext-2-raw-v1
split: test

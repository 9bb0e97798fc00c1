"""From text to tokens: the tokenizer, chat templates, and the control tokens that a user may not write."""

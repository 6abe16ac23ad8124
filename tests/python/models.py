"""A small model of transformers', and a tokenizer for it."""

import tokenizers
import torch
import transformers


def llama(**changes):
    """The same one each time, with tied embeddings."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 12, "vocab_size": 32, "num_hidden_layers": 2}
    settings = {**sizes, "num_attention_heads": 2, "tie_word_embeddings": True, **changes}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{at}": at for at in range(32)}, "w3")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
    )

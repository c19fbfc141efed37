"""The most tokens that OpenAI's models can write in one answer. The published prices do not say.

OpenAI's requests need no cap, so a budget would otherwise hold a whole context window of output for each. The figures
are those of the model profiles in `langchain-openai`, and a test compares them. A model that is missing is only held
for more than it can use.
"""

_OPENAI = {
    16_384: "gpt-4o gpt-4o-mini",
    32_768: "gpt-4.1 gpt-4.1-mini",
    128_000: (
        "gpt-5.1 gpt-5.2 gpt-5.2-pro gpt-5.3-codex gpt-5.4 gpt-5.4-mini gpt-5.4-nano gpt-5.4-pro gpt-5.5 gpt-5.5-pro "
        "gpt-5.6-luna gpt-5.6-sol gpt-5.6-terra gpt-6-astra gpt-6-luna gpt-6-sol gpt-6.1-sol gpt-6.1-terra "
        "gpt-6.2-astra gpt-6.2-sol gpt-6.3-astra"
    ),
}

OUTPUT_LIMITS = {("openai", model_id): tokens for tokens, ids in _OPENAI.items() for model_id in ids.split()}
"""By the provider and the id under which the prices are published."""

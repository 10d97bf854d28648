import os

import openai

client = openai.OpenAI(base_url=os.environ["MOCK_URL"], api_key="mock")


def use():
    chat = client.chat.completions.create(
        model="mock", messages=[{"role": "user", "content": "hi"}]
    )
    return {"answer": chat.choices[0].message.content}

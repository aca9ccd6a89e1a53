"""Guard inside vLLM's OpenAI-compatible server.

    worker      scores every step on the device, with the shared scorer
    scheduler   sends each step's scores along with its token
    gate        in the API process: holds tokens until they are scored, and applies the policy
    middleware  closes every route that is not guarded; `requests` checks the others' bodies
    reporter    adds the `guard` field and the refusal to responses

These use private parts of vLLM, so `launch` refuses any release but the one they were written for.
"""

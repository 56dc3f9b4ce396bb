"""Uses three frameworks as their own docs do. Only OPENAI_BASE_URL tells them of Headrace.

Usage: use_clients.py MODEL [TOOL_CHOICE]. It prints what each framework returned, as JSON.
"""

import json
import sys
from typing import Literal

import agents
import instructor
import openai
import pydantic_ai
from pydantic import BaseModel


class City(BaseModel):
    name: Literal["Paris", "Rome", "Oslo"]
    is_capital: bool


def use_openai_agents(model, tool_choice):
    asked = []

    @agents.function_tool
    def get_weather(city: Literal["Paris", "Rome", "Oslo"]) -> str:
        """Return the weather in a city."""
        asked.append(city)
        return "It is snowing."

    settings = agents.ModelSettings(tool_choice=tool_choice)
    agent = agents.Agent("Forecaster", model=model, tools=[get_weather], model_settings=settings)
    run = agents.Runner.run_sync(agent, "What is the weather in Oslo?")
    return {"asked": asked, "answer": run.final_output}


def use_pydantic_ai(model):
    agent = pydantic_ai.Agent(f"openai:{model}", output_type=City)
    return agent.run_sync("In which city is the Louvre?").output.model_dump()


def use_instructor(model):
    messages = [{"role": "user", "content": "In which city is the Louvre?"}]
    client = instructor.from_openai(openai.OpenAI())
    return client.create(model=model, response_model=City, messages=messages).model_dump()


if __name__ == "__main__":
    # Otherwise openai-agents sends its traces to OpenAI, whatever the base URL is.
    agents.set_tracing_disabled(True)
    model, tool_choice = [*sys.argv[1:], None][:2]
    found = {
        "openai-agents": use_openai_agents(model, tool_choice),
        "pydantic-ai": use_pydantic_ai(model),
        "instructor": use_instructor(model),
    }
    print(json.dumps(found))

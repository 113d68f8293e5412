// Makes one call with the openai Node SDK, which reads its base URL and key from the environment,
// and prints what an app would get.
const { OpenAI } = require("openai");

const [name, model] = process.argv.slice(2);
const client = new OpenAI({ maxRetries: 0 });
const messages = [{ role: "user", content: "hi" }];
const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const tools = [{ type: "function", function: { name: "weather", parameters } }];

const calls = {
  chat: () => client.chat.completions.create({ model, messages }),

  async stream() {
    let text = "";
    try {
      for await (const chunk of await client.chat.completions.create({ model, messages, stream: true })) {
        text += chunk.choices[0]?.delta.content ?? "";
      }
    } catch (error) {
      if (!(error instanceof OpenAI.APIError)) throw error;
      return { text, error: error.message };
    }
    return { text };
  },

  async tools() {
    const turn = async () => (await client.chat.completions.stream({ model, messages, tools }).finalChatCompletion()).choices[0];
    const first = await turn();
    messages.push(first.message);
    for (const call of first.message.tool_calls) {
      const { city } = JSON.parse(call.function.arguments);
      messages.push({ role: "tool", tool_call_id: call.id, content: `Sun in ${city}` });
    }
    return [first, await turn()];
  },

  async embed() {
    const reply = await client.embeddings.create({ model, input: ["one", "two"] });
    return reply.data.map((item) => Array.from(item.embedding));
  },
};

calls[name]().then((result) => console.log(JSON.stringify(result)));

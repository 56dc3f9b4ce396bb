// Prints 100 schemas that zod generates, one on each line. To remake `schemas.jsonl`:
//
//     npm install && node generate.js > schemas.jsonl

import { zodResponseFormat } from "openai/helpers/zod";
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { zodToJsonSchema } from "zod-to-json-schema";

function commonFields(z) {
  const address = z.object({ street: z.string().max(30), postcode: z.string().regex(/^\d{5}$/) });
  const topic = z.lazy(() => z.object({ title: z.string().max(20), parts: z.array(topic).max(2) }));
  return {
    name: z.string().min(1).max(30),
    note: z.string().nullable(),
    age: z.number().int().min(0).max(120),
    count: z.number().int(),
    price: z.number().positive().multipleOf(0.01),
    score: z.number().gt(0).lt(1),
    offset: z.number().safe(),
    dozens: z.number().int().nonnegative().multipleOf(12),
    paid: z.boolean(),
    mood: z.enum(["good", "mixed", "bad"]),
    version: z.literal(2),
    value: z.union([z.string().max(10), z.number(), z.boolean()]),
    pet: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("cat"), lives: z.number().int().max(9) }),
      z.object({ kind: z.literal("dog"), breed: z.string().max(20) }),
    ]),
    tags: z.array(z.string().max(12)).min(1).max(4),
    address,
    moves: z.array(z.object({ from: address, to: address.nullable() })).max(2),
    outline: topic,
    email: z.string().email(),
    website: z.string().url(),
    id: z.string().uuid(),
    key: z.string().cuid2(),
    ulid: z.string().ulid(),
    created: z.string().datetime({ offset: true }),
    birthday: z.string().date(),
    opens: z.string().time(),
    lasts: z.string().duration(),
    icon: z.string().emoji(),
    slug: z.string().regex(/^[\w-]+(\.[\w-]+)?$/),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,16}$/),
    user: z.string().regex(/^(?!admin$)[a-z]{3,12}$/),
  };
}

// OpenAI's helper takes only what its strict mode can express, so it does not get these.
function looseFields(z) {
  return {
    nickname: z.string().max(20).optional(),
    retries: z.number().int().default(3),
    extra: z.unknown(),
    sku: z.string().startsWith("SKU-").endsWith("/x").max(16),
    blob: z.string().base64(),
    stock: z.record(z.string(), z.number().int()),
    limits: z.record(z.enum(["cpu", "memory"]), z.number()),
    headers: z.record(z.string().regex(/^x-[a-z]+$/), z.string().max(10)),
    size: z.tuple([z.number(), z.number()]),
    command: z.tuple([z.enum(["add", "remove"])]).rest(z.number().int()),
    labels: z.object({ owner: z.string().max(10) }).catchall(z.boolean()),
    staff: z.intersection(z.object({ name: z.string() }), z.object({ role: z.string() })),
  };
}

const fields3 = {
  ...commonFields(z3),
  ...looseFields(z3),
  colours: z3.set(z3.enum(["red", "green", "blue"])),
  scores: z3.map(z3.string(), z3.number()),
  total: z3.bigint(),
  seen: z3.date(),
  host: z3.string().ip(),
};
const fields4 = {
  ...commonFields(z4),
  ...looseFields(z4),
  port: z4.int32(),
  weight: z4.float64(),
  host: z4.union([z4.ipv4(), z4.ipv6()]),
  domain: z4.hostname(),
  phone: z4.e164(),
  width: z4.templateLiteral([z4.number().int(), z4.enum(["px", "em"])]),
  data: z4.json(),
};
const openai = (schema) => zodResponseFormat(schema, "answer").json_schema.schema;
const generators = [
  [20, z3, fields3, zodToJsonSchema],
  [5, z3, fields3, (schema) => zodToJsonSchema(schema, { name: "answer", target: "jsonSchema2019-09" })],
  [5, z3, fields3, (schema) => zodToJsonSchema(schema, { target: "openApi3" })],
  [10, z3, commonFields(z3), openai],
  [30, z4, fields4, (schema) => z4.toJSONSchema(schema)],
  [10, z4, fields4, (schema) => z4.toJSONSchema(schema, { target: "draft-7", reused: "ref" })],
  [5, z4, fields4, (schema) => z4.toJSONSchema(schema, { target: "draft-4", io: "input" })],
  [5, z4, fields4, (schema) => z4.toJSONSchema(schema, { target: "openapi-3.0" })],
  [10, z4, commonFields(z4), openai],
];

let seed = 1;
const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;

for (const [count, z, fields, generate] of generators) {
  for (let n = 0; n < count; n++) {
    const entries = Object.entries(fields);
    const shape = Object.fromEntries(
      Array.from({ length: 2 + below(4) }, () => entries[below(entries.length)]),
    );
    if (below(8) === 0) shape.next = z.lazy(() => schema).nullable();
    const schema = z.object(shape);
    console.log(JSON.stringify(generate(schema)));
  }
}

# Generated from api/lorakeet by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.lorakeet.dev
spec:
  group: lorakeet.dev
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Progress
      type: string
      jsonPath: .status.progress.summary
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: Time left
      type: string
      jsonPath: .status.progress.timeLeft
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Model
      type: string
      jsonPath: .spec.model.uri
      priority: 1
    - name: Adapter
      type: string
      jsonPath: .status.adapter.uri
      priority: 1
    - name: Score
      type: string
      jsonPath: .status.scoreSummary
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A FineTuneJob trains a LoRA adapter and stores it.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              model:
                properties:
                  uri:
                    description: A Hub repository, or a folder as `save_pretrained` writes it, with safetensors weights.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    pattern: ^((hf|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The branch, tag or commit of a Hub repository.
                  secretRef:
                    properties:
                      name:
                        description: A Secret in the job's namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                    description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                    x-kubernetes-preserve-unknown-fields: true
                  quantization:
                    description: 'How the frozen weights are stored while training; `nf4` is QLoRA. A quantized model needs
                      no setting. Default: none.'
                    enum:
                    - none
                    - int8
                    - nf4
                    type: string
                  doubleQuantization:
                    description: 'With `nf4`, also quantize the quantization constants. Default: true.'
                    type: boolean
                  dtype:
                    description: 'The compute type. `auto` is bfloat16 where the hardware has it, else float16 on a GPU and
                      float32 on a CPU. Default: auto.'
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                  trustRemoteCode:
                    description: 'Allow the Python files that come with the model to run, with the pod''s credentials. Default:
                      false.'
                    type: boolean
                  configOverrides:
                    description: Settings to lay over the model's `config.json`, such as `rope_scaling`. A merged model ships
                      with them.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - uri
                type: object
                description: The model to adapt.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                  message: revision needs an hf:// uri
              method:
                properties:
                  dpo:
                    properties:
                      beta:
                        description: 'How closely the adapter is held to the reference. Default: 0.1.'
                        type: number
                        exclusiveMinimum: true
                        minimum: 0
                      loss:
                        description: '`sigmoid` is DPO''s own. `ipo` draws the margin for each token towards `1 / (2 * beta)`.
                          Default: sigmoid.'
                        enum:
                        - sigmoid
                        - ipo
                        type: string
                      sftWeight:
                        description: 'The weight of the supervised loss of the chosen answers, which is added. Default: 0.'
                        type: number
                        minimum: 0
                    type: object
                    description: Direct preference optimization, on rows with a chosen and a rejected answer.
                    x-kubernetes-preserve-unknown-fields: true
                  kto:
                    properties:
                      beta:
                        description: 'How closely the adapter is held to the reference. Default: 0.1.'
                        type: number
                        exclusiveMinimum: true
                        minimum: 0
                      desirableWeight:
                        description: 'The weight of each good answer. Default: 1.'
                        type: number
                        exclusiveMinimum: true
                        minimum: 0
                      undesirableWeight:
                        description: 'The weight of each bad answer. Default: 1.'
                        type: number
                        exclusiveMinimum: true
                        minimum: 0
                    type: object
                    description: Kahneman-Tversky optimization, on answers that are each marked as good or bad.
                    x-kubernetes-preserve-unknown-fields: true
                  grpo:
                    properties:
                      rewards:
                        description: Graders, as under `scoring`, whose weighted sum is an answer's reward.
                        items:
                          properties:
                            name:
                              description: The name of its score.
                              maxLength: 40
                              minLength: 1
                              pattern: ^[A-Za-z][-_A-Za-z0-9]*$
                              type: string
                            type:
                              description: How an answer becomes a number.
                              enum:
                              - exactMatch
                              - contains
                              - number
                              - regex
                              - json
                              - rougeL
                              - toolCall
                              - python
                              - judge
                              type: string
                            extract:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: A regular expression. Its last match, or that match's first group, is taken from
                                the answer and the expected.
                            ignoreCase:
                              description: 'Compare without regard to case. Outer white space never counts. Default: false.'
                              type: boolean
                            pattern:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: 'For `regex`: the score is 1 where this is found in the answer.'
                            source:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: 'For `python`: code that defines `grade(answer, expected, row)`, which returns
                                a number.'
                            judge:
                              properties:
                                url:
                                  description: An OpenAI-compatible server, such as `http://vllm:8000/v1`.
                                  maxLength: 4096
                                  minLength: 1
                                  type: string
                                  pattern: ^https?://[^/@\s]+(/[^\s]*)?$
                                model:
                                  description: The model that it is to use.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                prompt:
                                  description: Sandboxed Jinja over `prompt`, `answer`, `expected` and `row`. The reply must
                                    end with a score from 0 to 1.
                                  maxLength: 65536
                                  minLength: 1
                                  type: string
                                secretRef:
                                  properties:
                                    name:
                                      description: A Secret in the job's namespace.
                                      maxLength: 253
                                      minLength: 1
                                      type: string
                                  required:
                                  - name
                                  type: object
                                  description: '`{name}` of a Secret with the key `OPENAI_API_KEY`.'
                                  x-kubernetes-preserve-unknown-fields: true
                              required:
                              - url
                              - model
                              - prompt
                              type: object
                              description: 'For `judge`: the model that is asked.'
                              x-kubernetes-preserve-unknown-fields: true
                            timeoutSeconds:
                              description: 'The time that one answer may take, or for `judge` one request. Default: 60.'
                              maximum: 3600
                              minimum: 1
                              type: integer
                            weight:
                              description: 'Its factor in the sum that is an answer''s reward. A negative one makes it a penalty.
                                Default: 1.'
                              type: number
                          required:
                          - name
                          - type
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: (self.type == 'regex') == has(self.pattern)
                            message: type regex needs pattern, and no other type takes it
                          - rule: (self.type == 'python') == has(self.source)
                            message: type python needs source, and no other type takes it
                          - rule: (self.type == 'judge') == has(self.judge)
                            message: type judge needs judge, and no other type takes it
                        maxItems: 16
                        minItems: 1
                        type: array
                      generations:
                        description: 'The answers that are sampled for each prompt, and compared with each other. Default:
                          8.'
                        maximum: 1024
                        minimum: 2
                        type: integer
                      maxNewTokens:
                        description: 'The most tokens in an answer. `training.maxLength` limits it together with its prompt.
                          Default: 512.'
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      temperature:
                        description: 'The logits are divided by this, in sampling and in the loss. Default: 1.'
                        type: number
                        minimum: 0.01
                        maximum: 100
                      beta:
                        description: 'The weight of a KL penalty, which holds the adapter to the reference. Default: 0.'
                        type: number
                        minimum: 0
                    required:
                    - rewards
                    type: object
                    description: Group relative policy optimization, on prompts whose sampled answers are graded.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: self.rewards.all(a, self.rewards.exists_one(b, a.name == b.name))
                      message: give each reward a name of its own
                    - rule: self.rewards.exists(r, !has(r.weight) || double(r.weight) != 0.0)
                      message: at least one reward needs a weight other than 0
                type: object
                description: Learn from preferences or rewards. Training is supervised when this is unset.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '[has(self.dpo), has(self.kto), has(self.grpo)].filter(x, x).size() == 1'
                  message: 'set exactly one of dpo, kto and grpo, as in `method: {dpo: {}}`'
              tokenizer:
                properties:
                  addTokens:
                    description: Ordinary tokens to add, or known ones to teach. Their embedding rows are trained and shipped.
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 4096
                    type: array
                  padToken:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: The pad token of the shipped tokenizer; added when unknown.
                  eosToken:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: The token that ends an answer; added when unknown, and written to the generation config.
                  chatTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: A Jinja chat template to use and ship instead of the model's.
                  chatTemplateFrom:
                    properties:
                      uri:
                        description: A Hub repository or a folder with a tokenizer's or a processor's chat template. It needs
                          no weights.
                        maxLength: 4096
                        minLength: 1
                        type: string
                        pattern: ^((hf|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                      revision:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The branch, tag or commit of a Hub repository.
                      secretRef:
                        properties:
                          name:
                            description: A Secret in the job's namespace.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                        description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - uri
                    type: object
                    description: Another model, whose chat template to use and ship instead.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                      message: revision needs an hf:// uri
                  chatTemplateArgs:
                    description: Variables for the chat template, such as `enable_thinking`. A row's `chat_template_kwargs`
                      wins.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Changes to the model's tokenizer.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!(has(self.chatTemplate) && has(self.chatTemplateFrom))'
                  message: set chatTemplate or chatTemplateFrom, not both
              datasets:
                description: The training data, shuffled together.
                items:
                  properties:
                    uri:
                      description: A file, folder, glob, Hub data set or `save_to_disk` folder.
                      maxLength: 4096
                      minLength: 1
                      type: string
                      pattern: ^((hf|https|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                    secretRef:
                      properties:
                        name:
                          description: A Secret in the job's namespace.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      type: object
                      description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                      x-kubernetes-preserve-unknown-fields: true
                    format:
                      description: 'The files'' format. `auto` goes by the file name, `csv` covers TSV too, and a `document`
                        is one text row. Default: auto.'
                      enum:
                      - auto
                      - jsonl
                      - json
                      - csv
                      - parquet
                      - arrow
                      - xlsx
                      - text
                      - document
                      type: string
                    jsonKey:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The key of a JSON file that holds the rows.
                    sheet:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The sheet of an Excel workbook that holds the rows.
                    subset:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The configuration of a Hub data set, or the subfolder of a folder.
                    split:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The split of a Hub data set or folder; `train` when unset.
                    revision:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The branch, tag or commit of a Hub data set.
                    limit:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: Read only the first rows that pass `where`, counted before validation and hold-out.
                    where:
                      maxLength: 65536
                      minLength: 1
                      type: string
                      description: A sandboxed Jinja expression over a row, such as `score >= 4`. Rows for which it is false
                        are left out.
                    weight:
                      description: 'The passes over this data set in each epoch, after the hold-out. It may be fractional.
                        Default: 1.'
                      type: number
                      maximum: 100
                      exclusiveMinimum: true
                      minimum: 0
                    columns:
                      properties:
                        prompt:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with the prompt.
                        completion:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with the answer.
                        system:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with the system prompt.
                        messages:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with an OpenAI or ShareGPT conversation.
                        tools:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with tool definitions.
                        text:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with plain text.
                        inputIds:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with token ids.
                        labels:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'The column with labels for the token ids: -100 where not trained, not shifted.'
                        chosen:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'For DPO and KTO: the column with the better answer.'
                        rejected:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'For DPO and KTO: the column with the worse answer.'
                        desirable:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'For KTO: the column that says whether the answer is good.'
                        images:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The column with the row's image or images. It alone may be set beside a `template`.
                      type: object
                      description: The names of your columns, where they are not recognised.
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '[has(self.prompt) || has(self.completion), has(self.messages), has(self.text), has(self.inputIds)
                          || has(self.labels)].filter(x, x).size() <= 1'
                        message: 'name the columns of one shape: prompt and completion, messages, text, or inputIds and labels'
                    images:
                      properties:
                        fetch:
                          description: 'Whether the check downloads the images that rows name by an `http` or `https` URL.
                            Default: false.'
                          type: boolean
                        maxPixels:
                          maximum: 2147483647
                          minimum: 1024
                          type: integer
                          description: Larger images are scaled down to this many pixels, before the model's processor gets
                            them.
                      type: object
                      description: How the rows' images are read.
                      x-kubernetes-preserve-unknown-fields: true
                    template:
                      properties:
                        system:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Renders the system prompt.
                        prompt:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Renders the prompt.
                        completion:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Renders the answer.
                        text:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: Renders the whole text, instead of the three above.
                        chosen:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: 'For DPO and KTO: renders the better answer, instead of `completion`.'
                        rejected:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: 'For DPO and KTO: renders the worse answer.'
                        desirable:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: 'For KTO: renders whether the answer is good, as true or false.'
                      type: object
                      description: Sandboxed Jinja over a row, which sees each column as a variable.
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: 'has(self.text) ? !has(self.system) && !has(self.prompt) && !has(self.completion) && !has(self.chosen)
                          : has(self.prompt)'
                        message: set prompt and completion (and optionally system), or text alone
                      - rule: has(self.chosen) == has(self.rejected) && !(has(self.chosen) && has(self.completion))
                        message: set chosen and rejected together, in place of completion
                    responseMarker:
                      maxLength: 256
                      minLength: 1
                      type: string
                      description: The string that separates prompt and response in text rows. Its last occurrence counts.
                    chat:
                      description: 'Whether to wrap prompt and completion in the chat template; `auto` does if there is one.
                        Default: auto.'
                      enum:
                      - auto
                      - always
                      - never
                      type: string
                    trainOn:
                      description: 'The tokens that count in the loss; `auto` means the responses, or all of an unmarked text.
                        Default: auto.'
                      enum:
                      - auto
                      - responses
                      - lastResponse
                      - all
                      type: string
                    maxPromptLength:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: Keep this many tokens of each prompt or user turn, before chat wrapping.
                    maxCompletionLength:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: Keep this many tokens of each answer. An answer that is cut gets no end token.
                    onTooLong:
                      description: 'What to do with a row over `training.maxLength`. `auto` splits plain text and truncates
                        the rest. Default: auto.'
                      enum:
                      - auto
                      - truncate
                      - split
                      - skip
                      - fail
                      type: string
                    onInvalid:
                      description: 'What to do with a row that cannot be read. Default: fail.'
                      enum:
                      - fail
                      - skip
                      type: string
                  required:
                  - uri
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-validations:
                  - rule: '!has(self.template) || !has(self.columns) || !(has(self.columns.prompt) || has(self.columns.completion)
                      || has(self.columns.system) || has(self.columns.messages) || has(self.columns.tools) || has(self.columns.text)
                      || has(self.columns.inputIds) || has(self.columns.labels) || has(self.columns.chosen) || has(self.columns.rejected)
                      || has(self.columns.desirable))'
                    message: set template or columns, not both
                  - rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                    message: revision needs an hf:// uri
                maxItems: 32
                minItems: 1
                type: array
              evaluation:
                properties:
                  fraction:
                    type: number
                    description: The share of the rows of `datasets` to hold out.
                    exclusiveMinimum: true
                    exclusiveMaximum: true
                    minimum: 0
                    maximum: 1
                  datasets:
                    description: Separate data to evaluate on.
                    items:
                      properties:
                        uri:
                          description: A file, folder, glob, Hub data set or `save_to_disk` folder.
                          maxLength: 4096
                          minLength: 1
                          type: string
                          pattern: ^((hf|https|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                        secretRef:
                          properties:
                            name:
                              description: A Secret in the job's namespace.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - name
                          type: object
                          description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                          x-kubernetes-preserve-unknown-fields: true
                        format:
                          description: 'The files'' format. `auto` goes by the file name, `csv` covers TSV too, and a `document`
                            is one text row. Default: auto.'
                          enum:
                          - auto
                          - jsonl
                          - json
                          - csv
                          - parquet
                          - arrow
                          - xlsx
                          - text
                          - document
                          type: string
                        jsonKey:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The key of a JSON file that holds the rows.
                        sheet:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The sheet of an Excel workbook that holds the rows.
                        subset:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The configuration of a Hub data set, or the subfolder of a folder.
                        split:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The split of a Hub data set or folder; `train` when unset.
                        revision:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The branch, tag or commit of a Hub data set.
                        limit:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Read only the first rows that pass `where`, counted before validation and hold-out.
                        where:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: A sandboxed Jinja expression over a row, such as `score >= 4`. Rows for which it is
                            false are left out.
                        weight:
                          description: 'The passes over this data set in each epoch, after the hold-out. It may be fractional.
                            Default: 1.'
                          type: number
                          maximum: 100
                          exclusiveMinimum: true
                          minimum: 0
                        columns:
                          properties:
                            prompt:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with the prompt.
                            completion:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with the answer.
                            system:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with the system prompt.
                            messages:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with an OpenAI or ShareGPT conversation.
                            tools:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with tool definitions.
                            text:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with plain text.
                            inputIds:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with token ids.
                            labels:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'The column with labels for the token ids: -100 where not trained, not shifted.'
                            chosen:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'For DPO and KTO: the column with the better answer.'
                            rejected:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'For DPO and KTO: the column with the worse answer.'
                            desirable:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'For KTO: the column that says whether the answer is good.'
                            images:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with the row's image or images. It alone may be set beside a `template`.
                          type: object
                          description: The names of your columns, where they are not recognised.
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: '[has(self.prompt) || has(self.completion), has(self.messages), has(self.text), has(self.inputIds)
                              || has(self.labels)].filter(x, x).size() <= 1'
                            message: 'name the columns of one shape: prompt and completion, messages, text, or inputIds and
                              labels'
                        images:
                          properties:
                            fetch:
                              description: 'Whether the check downloads the images that rows name by an `http` or `https`
                                URL. Default: false.'
                              type: boolean
                            maxPixels:
                              maximum: 2147483647
                              minimum: 1024
                              type: integer
                              description: Larger images are scaled down to this many pixels, before the model's processor
                                gets them.
                          type: object
                          description: How the rows' images are read.
                          x-kubernetes-preserve-unknown-fields: true
                        template:
                          properties:
                            system:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: Renders the system prompt.
                            prompt:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: Renders the prompt.
                            completion:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: Renders the answer.
                            text:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: Renders the whole text, instead of the three above.
                            chosen:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: 'For DPO and KTO: renders the better answer, instead of `completion`.'
                            rejected:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: 'For DPO and KTO: renders the worse answer.'
                            desirable:
                              maxLength: 65536
                              minLength: 1
                              type: string
                              description: 'For KTO: renders whether the answer is good, as true or false.'
                          type: object
                          description: Sandboxed Jinja over a row, which sees each column as a variable.
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                          - rule: 'has(self.text) ? !has(self.system) && !has(self.prompt) && !has(self.completion) && !has(self.chosen)
                              : has(self.prompt)'
                            message: set prompt and completion (and optionally system), or text alone
                          - rule: has(self.chosen) == has(self.rejected) && !(has(self.chosen) && has(self.completion))
                            message: set chosen and rejected together, in place of completion
                        responseMarker:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The string that separates prompt and response in text rows. Its last occurrence counts.
                        chat:
                          description: 'Whether to wrap prompt and completion in the chat template; `auto` does if there is
                            one. Default: auto.'
                          enum:
                          - auto
                          - always
                          - never
                          type: string
                        trainOn:
                          description: 'The tokens that count in the loss; `auto` means the responses, or all of an unmarked
                            text. Default: auto.'
                          enum:
                          - auto
                          - responses
                          - lastResponse
                          - all
                          type: string
                        maxPromptLength:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Keep this many tokens of each prompt or user turn, before chat wrapping.
                        maxCompletionLength:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Keep this many tokens of each answer. An answer that is cut gets no end token.
                        onTooLong:
                          description: 'What to do with a row over `training.maxLength`. `auto` splits plain text and truncates
                            the rest. Default: auto.'
                          enum:
                          - auto
                          - truncate
                          - split
                          - skip
                          - fail
                          type: string
                        onInvalid:
                          description: 'What to do with a row that cannot be read. Default: fail.'
                          enum:
                          - fail
                          - skip
                          type: string
                      required:
                      - uri
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '!has(self.template) || !has(self.columns) || !(has(self.columns.prompt) || has(self.columns.completion)
                          || has(self.columns.system) || has(self.columns.messages) || has(self.columns.tools) || has(self.columns.text)
                          || has(self.columns.inputIds) || has(self.columns.labels) || has(self.columns.chosen) || has(self.columns.rejected)
                          || has(self.columns.desirable))'
                        message: set template or columns, not both
                      - rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                        message: revision needs an hf:// uri
                    maxItems: 32
                    type: array
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The steps between evaluations; a tenth of the run when unset. One runs before training, and
                      one after it.
                  keepBest:
                    description: 'Ship the adapter with the lowest evaluation loss instead of the last. Default: false.'
                    type: boolean
                  patience:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Stop after this many evaluations without improvement.
                type: object
                description: Loss on data that is not trained on.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!(has(self.fraction) && has(self.datasets) && size(self.datasets) > 0)'
                  message: set fraction or datasets, not both
                - rule: has(self.fraction) || (has(self.datasets) && size(self.datasets) > 0) || !(has(self.everySteps) ||
                    has(self.patience) || (has(self.keepBest) && self.keepBest))
                  message: everySteps, keepBest and patience need fraction or datasets
              lora:
                properties:
                  rank:
                    description: 'The rank of each adapter. Default: 16.'
                    maximum: 4096
                    minimum: 1
                    type: integer
                  alpha:
                    description: 'The adapters'' strength: they are scaled by `alpha / rank`. Default: 32.'
                    type: number
                    exclusiveMinimum: true
                    minimum: 0
                  dropout:
                    description: 'Dropout on the adapters'' input. A `method` trains without. Default: 0.'
                    type: number
                    minimum: 0
                    exclusiveMaximum: true
                    maximum: 1
                  targetModules:
                    description: 'Ends of module names; each must match. `all-linear` is all that text uses but head, routers
                      and experts. Default: [all-linear].'
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                  targetPattern:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A regular expression that matches the whole of each module's name, instead of `targetModules`.
                  experts:
                    description: 'Also adapt the routed experts of a mixture of experts. Default: false.'
                    type: boolean
                  modulesToSave:
                    description: Modules to train in full, such as `embed_tokens` and `lm_head`.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  rsLora:
                    description: 'Scale the adapters by `alpha / sqrt(rank)` instead of `alpha / rank`. Default: false.'
                    type: boolean
                  dora:
                    description: 'Also learn a magnitude for each output (DoRA). Default: false.'
                    type: boolean
                  initFrom:
                    properties:
                      uri:
                        description: A Hub repository, or a folder as `save_pretrained` writes it, with safetensors weights.
                        maxLength: 4096
                        minLength: 1
                        type: string
                        pattern: ^((hf|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                      revision:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The branch, tag or commit of a Hub repository.
                      secretRef:
                        properties:
                          name:
                            description: A Secret in the job's namespace.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                        description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - uri
                    type: object
                    description: An adapter to continue from. Fields above that you leave unset are taken from it, except
                      `dropout`.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.revision) || self.uri.startsWith(''hf://'')'
                      message: revision needs an hf:// uri
                type: object
                description: The adapters.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!(has(self.targetModules) && has(self.targetPattern))'
                  message: set targetModules or targetPattern, not both
                - rule: '!(has(self.experts) && self.experts) || !((has(self.dora) && self.dora) || (has(self.dropout) &&
                    double(self.dropout) > 0.0))'
                  message: peft cannot load an adapter of experts that has dropout or dora; remove those, or experts
              training:
                properties:
                  epochs:
                    description: 'The number of passes over the data, which may be fractional. An epoch''s last partial batch
                      is kept. Default: 1.'
                    type: number
                    maximum: 100000
                    exclusiveMinimum: true
                    minimum: 0
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The number of optimizer steps, instead of `epochs`.
                  batchSize:
                    description: 'Examples in an optimizer step, over all GPUs. Under DPO those are pairs, and under GRPO
                      prompts. Default: 16.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxLength:
                    description: 'The most tokens in an example. The model''s own limit applies where it is lower. Default:
                      2048.'
                    maximum: 2147483647
                    minimum: 2
                    type: integer
                  learningRate:
                    description: 'The peak learning rate. Under a `method` it is 0.00001 when unset. Default: 0.0002.'
                    type: number
                    maximum: 1000
                    exclusiveMinimum: true
                    minimum: 0
                  scheduler:
                    description: 'What the learning rate does after the warm-up. Default: cosine.'
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupRatio:
                    description: 'The share of the steps over which the rate rises from zero. Default: 0.03.'
                    type: number
                    minimum: 0
                    maximum: 1
                  warmupSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: The number of steps over which the rate rises from zero, instead of `warmupRatio`.
                  weightDecay:
                    description: 'AdamW''s decay, applied to matrices only. Default: 0.'
                    type: number
                    minimum: 0
                  maxGradNorm:
                    description: 'Gradients are clipped to this norm; 0 switches clipping off. Default: 1.'
                    type: number
                    minimum: 0
                  optimizer:
                    description: 'The optimizer. The 8-bit ones keep their state in a quarter of the memory. Default: adamw.'
                    enum:
                    - adamw
                    - adamw8bit
                    - pagedAdamw8bit
                    type: string
                  seed:
                    description: 'Seeds the adapters'' first values, the data order, the hold-out, dropout and GRPO''s samples.
                      Default: 42.'
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                description: The optimization.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!(has(self.epochs) && has(self.maxSteps))'
                  message: set epochs or maxSteps, not both
                - rule: '!(has(self.warmupRatio) && has(self.warmupSteps))'
                  message: set warmupRatio or warmupSteps, not both
              sweep:
                properties:
                  learningRate:
                    description: Values to try for `training.learningRate`.
                    items:
                      type: number
                      maximum: 1000
                      exclusiveMinimum: true
                      minimum: 0
                    maxItems: 64
                    type: array
                  rank:
                    description: Values to try for `lora.rank`.
                    items:
                      maximum: 4096
                      minimum: 1
                      type: integer
                    maxItems: 64
                    type: array
                  alpha:
                    description: Values to try for `lora.alpha`.
                    items:
                      type: number
                      exclusiveMinimum: true
                      minimum: 0
                    maxItems: 64
                    type: array
                  batchSize:
                    description: Values to try for `training.batchSize`.
                    items:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxItems: 64
                    type: array
                  epochs:
                    description: Values to try for `training.epochs`.
                    items:
                      type: number
                      maximum: 100000
                      exclusiveMinimum: true
                      minimum: 0
                    maxItems: 64
                    type: array
                  seed:
                    description: Values to try for `training.seed`, which need `evaluation.datasets`.
                    items:
                      maximum: 2147483647
                      minimum: 0
                      type: integer
                    maxItems: 64
                    type: array
                  beta:
                    description: Values to try for the `beta` of `method`, which need a grader as the `metric`.
                    items:
                      type: number
                      minimum: 0
                    maxItems: 64
                    type: array
                  metric:
                    description: 'What ranks the trials: `evalLoss`, or the name of a grader under `scoring`. Default: evalloss.'
                    maxLength: 40
                    minLength: 1
                    pattern: ^[A-Za-z][-_A-Za-z0-9]*$
                    type: string
                  halving:
                    description: 'Keep only the best third of the trials at 1/9 of their steps, and again at 1/3. Default:
                      true.'
                    type: boolean
                type: object
                description: Settings to try. The best trial is the job's result, and its run id is that of a plain run of
                  its values.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: (has(self.learningRate) && size(self.learningRate) > 0) || (has(self.rank) && size(self.rank) > 0)
                    || (has(self.alpha) && size(self.alpha) > 0) || (has(self.batchSize) && size(self.batchSize) > 0) || (has(self.epochs)
                    && size(self.epochs) > 0) || (has(self.seed) && size(self.seed) > 0) || (has(self.beta) && size(self.beta)
                    > 0)
                  message: a sweep needs values for one of learningRate, rank, alpha, batchSize, epochs, seed, beta
                - rule: '((has(self.learningRate) && size(self.learningRate) > 0) ? size(self.learningRate) : 1) * ((has(self.rank)
                    && size(self.rank) > 0) ? size(self.rank) : 1) * ((has(self.alpha) && size(self.alpha) > 0) ? size(self.alpha)
                    : 1) * ((has(self.batchSize) && size(self.batchSize) > 0) ? size(self.batchSize) : 1) * ((has(self.epochs)
                    && size(self.epochs) > 0) ? size(self.epochs) : 1) * ((has(self.seed) && size(self.seed) > 0) ? size(self.seed)
                    : 1) * ((has(self.beta) && size(self.beta) > 0) ? size(self.beta) : 1) <= 64'
                  message: a sweep has at most 64 trials, and each combination of its values is one
              scoring:
                properties:
                  graders:
                    description: Each gives a score, which is the mean of its numbers over the rows.
                    items:
                      properties:
                        name:
                          description: The name of its score.
                          maxLength: 40
                          minLength: 1
                          pattern: ^[A-Za-z][-_A-Za-z0-9]*$
                          type: string
                        type:
                          description: How an answer becomes a number.
                          enum:
                          - exactMatch
                          - contains
                          - number
                          - regex
                          - json
                          - rougeL
                          - toolCall
                          - python
                          - judge
                          type: string
                        extract:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: A regular expression. Its last match, or that match's first group, is taken from the
                            answer and the expected.
                        ignoreCase:
                          description: 'Compare without regard to case. Outer white space never counts. Default: false.'
                          type: boolean
                        pattern:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: 'For `regex`: the score is 1 where this is found in the answer.'
                        source:
                          maxLength: 65536
                          minLength: 1
                          type: string
                          description: 'For `python`: code that defines `grade(answer, expected, row)`, which returns a number.'
                        judge:
                          properties:
                            url:
                              description: An OpenAI-compatible server, such as `http://vllm:8000/v1`.
                              maxLength: 4096
                              minLength: 1
                              type: string
                              pattern: ^https?://[^/@\s]+(/[^\s]*)?$
                            model:
                              description: The model that it is to use.
                              maxLength: 253
                              minLength: 1
                              type: string
                            prompt:
                              description: Sandboxed Jinja over `prompt`, `answer`, `expected` and `row`. The reply must end
                                with a score from 0 to 1.
                              maxLength: 65536
                              minLength: 1
                              type: string
                            secretRef:
                              properties:
                                name:
                                  description: A Secret in the job's namespace.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              type: object
                              description: '`{name}` of a Secret with the key `OPENAI_API_KEY`.'
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - url
                          - model
                          - prompt
                          type: object
                          description: 'For `judge`: the model that is asked.'
                          x-kubernetes-preserve-unknown-fields: true
                        timeoutSeconds:
                          description: 'The time that one answer may take, or for `judge` one request. Default: 60.'
                          maximum: 3600
                          minimum: 1
                          type: integer
                      required:
                      - name
                      - type
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: (self.type == 'regex') == has(self.pattern)
                        message: type regex needs pattern, and no other type takes it
                      - rule: (self.type == 'python') == has(self.source)
                        message: type python needs source, and no other type takes it
                      - rule: (self.type == 'judge') == has(self.judge)
                        message: type judge needs judge, and no other type takes it
                    maxItems: 16
                    type: array
                  limit:
                    description: 'The most evaluation rows to answer. Of more, this is a random sample that is the same in
                      each run. Default: 500.'
                    maximum: 20000
                    minimum: 1
                    type: integer
                  maxNewTokens:
                    description: 'The most tokens in an answer. Default: 256.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  gate:
                    description: Rules that must all hold. A run that fails one is stored, and neither promoted nor published.
                    items:
                      properties:
                        grader:
                          description: The name of one of `graders`.
                          maxLength: 40
                          minLength: 1
                          pattern: ^[A-Za-z][-_A-Za-z0-9]*$
                          type: string
                        atLeast:
                          type: number
                          description: The lowest score that passes.
                        over:
                          enum:
                          - base
                          - published
                          type: string
                          description: What the run must match or beat. `published` is the run in `latest.json`, scored again
                            on today's rows.
                        by:
                          description: 'The margin for `over`. A negative one allows a small drop. Default: 0.'
                          type: number
                      required:
                      - grader
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: has(self.atLeast) || has(self.over)
                        message: a rule of the gate needs atLeast, over or both
                      - rule: has(self.over) || !has(self.by)
                        message: by needs over
                    maxItems: 16
                    type: array
                type: object
                description: Have the finished adapter and the base answer the evaluation rows, and grade the answers.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.graders) || self.graders.all(a, self.graders.exists_one(b, a.name == b.name)) && self.graders.all(a,
                    a.name != ''evalLoss'')'
                  message: give each grader a name of its own, other than evalLoss
                - rule: '!has(self.gate) || self.gate.all(r, has(self.graders) && self.graders.exists(g, g.name == r.grader))'
                  message: each rule of the gate must name one of graders
              output:
                properties:
                  uri:
                    description: Each run gets a folder under this one.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    pattern: ^((s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                  secretRef:
                    properties:
                      name:
                        description: A Secret in the job's namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                    description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                    x-kubernetes-preserve-unknown-fields: true
                  merge:
                    description: 'Also write the base model with the adapter folded in, in 16 bits, to `<run id>/merged/`.
                      Default: false.'
                    type: boolean
                  gguf:
                    properties:
                      quantization:
                        description: 'The type of the matrices. Default: q8_0.'
                        enum:
                        - f16
                        - q8_0
                        - q4_0
                        type: string
                    type: object
                    description: Also write it for llama.cpp and Ollama, to `<run id>/gguf/<job name>.gguf`; `{}` switches
                      it on.
                    x-kubernetes-preserve-unknown-fields: true
                  publish:
                    description: Stable locations to serve from.
                    items:
                      properties:
                        uri:
                          description: A folder, a Hub repository, which is created private, or `oci://registry/repository:tag`.
                          maxLength: 4096
                          minLength: 1
                          type: string
                          pattern: ^((hf|oci|s3|gs|az|pvc)://[^/@\s]+|[^:/\n]*)(/[^\n]*)?$
                        content:
                          description: '`merged` implies `merge`, and `gguf` implies `gguf`. Default: adapter.'
                          enum:
                          - adapter
                          - merged
                          - gguf
                          type: string
                        path:
                          description: 'The folder of the files in an image. Default: /models.'
                          maxLength: 128
                          pattern: ^(/|(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+/?)$
                          type: string
                        plainHttp:
                          description: 'Reach the image''s registry without TLS. Default: false.'
                          type: boolean
                        versioned:
                          description: 'Write to `<uri>/<run id>/`, or to a tag that ends in the run id, and never change
                            it. Else each run replaces

                            the last. Default: false.'
                          type: boolean
                        overwrite:
                          description: 'Allow replacing files, or an image, that Lorakeet did not write. The job''s inputs
                            are never replaced. Default: false.'
                          type: boolean
                        secretRef:
                          properties:
                            name:
                              description: A Secret in the job's namespace.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - name
                          type: object
                          description: '`{name}` of a Secret with credentials for this URI alone. Changing it keeps the run.'
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - uri
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '!self.uri.startsWith(''oci://'') || self.uri.matches(r''^oci://[A-Za-z0-9.-]+(:[0-9]{1,5})?(/[a-z0-9]+(([.]|__?|-+)[a-z0-9]+)*)+(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?$'')'
                        message: write an image as oci://registry/repository:tag, with the repository in lower case and no
                          digest
                      - rule: self.uri.startsWith('oci://') || ((!has(self.path) || self.path == '/models') && !(has(self.plainHttp)
                          && self.plainHttp))
                        message: path and plainHttp need an oci:// uri
                      - rule: '!(has(self.versioned) && self.versioned && self.uri.startsWith(''hf://''))'
                        message: the Hub keeps each run as a commit, so remove versioned and serve a revision
                      - rule: '!(has(self.versioned) && self.versioned && self.uri.startsWith(''oci://'') && self.uri.matches('':[^:/]{56}[^:/]*$''))'
                        message: a versioned image's tag may have 55 characters, as the run id is added to it
                    maxItems: 8
                    type: array
                  keepRuns:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: How many of this job's newest finished runs to keep; all when unset. A run that is in use
                      stays too.
                required:
                - uri
                type: object
                description: Where results go.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.publish) || self.publish.all(a, self.publish.exists_one(b, a.uri == b.uri))'
                  message: give each entry of publish a uri of its own
              resources:
                properties:
                  requests:
                    additionalProperties:
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                      x-kubernetes-preserve-unknown-fields: true
                    description: Requests as in a container, laid over the computed ones. `"0"` removes one.
                    type: object
                  limits:
                    additionalProperties:
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                      x-kubernetes-preserve-unknown-fields: true
                    description: Limits as in a container, such as an RDMA device. One lowers a computed request, and `"0"`
                      removes one.
                    type: object
                  nodes:
                    description: 'Training pods. Default: 1.'
                    maximum: 256
                    minimum: 1
                    type: integer
                  gpus:
                    description: 'GPUs on each node; 0 trains on the CPU. `auto` takes the fewest that fit, up to 8, and needs
                      `gpuMemory`. Default: 1.'
                    maximum: 64
                    minimum: 0
                    pattern: ^auto$
                    x-kubernetes-int-or-string: true
                  gpuMemory:
                    minimum: 0
                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: One card's memory. With it, the check plans the strategy and refuses a job that cannot fit.
                      It picks no node.
                  gpuResourceName:
                    description: 'The name under which nodes advertise their GPUs. Default: nvidia.com/gpu.'
                    maxLength: 253
                    minLength: 1
                    type: string
                  claims:
                    description: Dynamic resource allocation. The claims must give `gpus` GPUs, unless `gpuResourceName` is
                      set as well.
                    items:
                      properties:
                        name:
                          description: The claim's name within the pod.
                          maxLength: 253
                          minLength: 1
                          type: string
                        resourceClaimTemplateName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A ResourceClaimTemplate, from which each training pod gets a claim of its own.
                        resourceClaimName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A ResourceClaim that exists, and that the pods share.
                        request:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: The one request of the claim to use; all of them when unset.
                      required:
                      - name
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '!(has(self.resourceClaimTemplateName) && has(self.resourceClaimName))'
                        message: set resourceClaimTemplateName or resourceClaimName, not both
                      - rule: has(self.resourceClaimTemplateName) || has(self.resourceClaimName)
                        message: a claim needs resourceClaimTemplateName or resourceClaimName
                    maxItems: 16
                    type: array
                  cpu:
                    minimum: 0
                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                    x-kubernetes-preserve-unknown-fields: true
                    description: Each training pod's CPU request.
                  memory:
                    minimum: 0
                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                    x-kubernetes-preserve-unknown-fields: true
                    description: Each training pod's memory request and limit. When unset, the request is the check's estimate.
                type: object
                description: What training runs on.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.gpus) || type(self.gpus) == int || has(self.gpuMemory)'
                  message: 'gpus: auto needs gpuMemory, the memory of one card, such as 80Gi'
              helperPods:
                properties:
                  requests:
                    additionalProperties:
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                      x-kubernetes-preserve-unknown-fields: true
                    description: Requests as in a container, laid over the computed ones. `"0"` removes one.
                    type: object
                  limits:
                    additionalProperties:
                      minimum: 0
                      pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                      x-kubernetes-preserve-unknown-fields: true
                    description: Limits as in a container, such as an RDMA device. One lowers a computed request, and `"0"`
                      removes one.
                    type: object
                  cpu:
                    minimum: 0
                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                    x-kubernetes-preserve-unknown-fields: true
                    description: Their CPU request; 500m when unset.
                  memory:
                    minimum: 0
                    pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                    x-kubernetes-preserve-unknown-fields: true
                    description: Their memory request and limit; when unset, no limit and a request of 1Gi, or up to 6Gi to
                      convert.
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: Labels of the nodes that may run them.
                    type: object
                  jobLabels:
                    additionalProperties:
                      type: string
                    description: Labels for their Jobs, such as a Kueue queue, laid over `pod.jobLabels`.
                    type: object
                type: object
                description: The pods of the check, the grading and the export, which need no GPU.
                x-kubernetes-preserve-unknown-fields: true
              runtime:
                properties:
                  strategy:
                    description: 'A copy on each GPU, layers spread over a node''s GPUs, or FSDP. `auto` takes the fastest
                      that fits. Default: auto.'
                    enum:
                    - auto
                    - replicate
                    - split
                    - shard
                    type: string
                  offload:
                    description: 'Where frozen layers that do not fit may wait; `disk` fills host memory first. Default: none.'
                    enum:
                    - none
                    - cpu
                    - disk
                    type: string
                  maxMemory:
                    properties:
                      gpu:
                        minimum: 0
                        pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                        x-kubernetes-preserve-unknown-fields: true
                        description: On each GPU.
                      cpu:
                        minimum: 0
                        pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][-+]?[0-9]{1,2})?$
                        x-kubernetes-preserve-unknown-fields: true
                        description: In each pod's host memory.
                    type: object
                    description: Caps on the frozen weights kept in each kind of memory.
                    x-kubernetes-preserve-unknown-fields: true
                  attention:
                    description: '`auto` is `flash` where the GPU and the model allow it, and else `sdpa`. On Hopper, long
                      rows take cuDNN. Default: auto.'
                    enum:
                    - auto
                    - sdpa
                    - flash
                    - eager
                    type: string
                  activationCheckpointing:
                    description: 'Recompute activations in the backward pass to save memory; `auto` does when they would not
                      fit. Default: auto.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in one forward pass; a longer example gets a pass of its own. Chosen for
                      you when unset.
                  compile:
                    description: 'Compile the decoder blocks with `torch.compile`; `auto` does on a GPU, in runs long enough
                      to repay it.

                      `never` also keeps GRPO''s sampler from replaying CUDA graphs. Default: auto.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  compileCache:
                    description: 'Share compiled code with other pods through the cluster''s model cache, where there is one.
                      Default: true.'
                    type: boolean
                  tiling:
                    description: 'Compute the head, MLPs, norms and attention in parts; `auto` tiles the head, and the rest
                      to save memory. Default: auto.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  activationOffload:
                    description: 'Keep the inputs of those layers that are recomputed in host memory; `auto` does when the
                      GPU has no room. Default: auto.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  groupedExperts:
                    description: 'Multiply quantized or adapted experts in groups, and not one by one; `auto` does on a GPU
                      with no `offload`. Default: auto.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  fusedAdapters:
                    description: 'Compute a linear layer and its adapter as one operation; `false` runs peft''s own code.
                      Default: true.'
                    type: boolean
                  pinnedMemory:
                    description: 'Lock the host memory of offloaded weights and activations, so that the host need not wait
                      for their copies. Default: true.'
                    type: boolean
                  stallSeconds:
                    description: 'In a pod, a trainer that does nothing for this long is ended, which counts as a crash. Default:
                      1800.'
                    maximum: 2147483647
                    minimum: 10
                    type: integer
                type: object
                description: How a step is computed. These change results by rounding and the dropout draw only.
                x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.strategy) || self.strategy != ''shard'' || !has(self.offload) || self.offload == ''none'''
                  message: strategy shard cannot offload; use split or replicate
              checkpoint:
                properties:
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Either trigger writes a checkpoint.
                  everySeconds:
                    description: 'Counted from the last checkpoint. Default: 600.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keep:
                    description: 'How many stay while the run is unfinished. Each holds the best adapter so far as well. Default:
                      2.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                description: When training is saved, besides on every graceful stop.
                x-kubernetes-preserve-unknown-fields: true
              tracking:
                properties:
                  logEverySteps:
                    description: 'How often a step is logged, and sent to trackers. `metrics.jsonl` has every step. Default:
                      10.'
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  wandb:
                    properties:
                      project:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: When unset, `WANDB_PROJECT` or `lorakeet`.
                      entity:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The team or user; when unset, the API key's default.
                      runName:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The run id when unset.
                    type: object
                    description: Report to Weights & Biases, with `WANDB_API_KEY`; `{}` switches it on.
                    x-kubernetes-preserve-unknown-fields: true
                  mlflow:
                    properties:
                      trackingUri:
                        maxLength: 4096
                        minLength: 1
                        type: string
                        description: The server; when unset, `MLFLOW_TRACKING_URI`.
                      experiment:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: When unset, `MLFLOW_EXPERIMENT_NAME` or `lorakeet`.
                      runName:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The run id when unset.
                    type: object
                    description: Report to MLflow; `{}` switches it on.
                    x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.trackingUri) || !self.trackingUri.contains(''@'')'
                      message: trackingUri must hold no credentials; set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD
                  tensorboard:
                    properties: {}
                    type: object
                    description: '`{}` writes event files to `<run id>/tensorboard/`.'
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: Logging and experiment trackers.
                x-kubernetes-preserve-unknown-fields: true
              pod:
                properties:
                  image:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A trainer image to use for every stage instead of the operator's.
                  imagePullPolicy:
                    enum:
                    - Always
                    - IfNotPresent
                    - Never
                    type: string
                    description: When to pull the image, as in a container.
                  imagePullSecrets:
                    description: The Secrets for pulling the image, as in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  env:
                    description: Environment variables, as in a container.
                    items:
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                        value:
                          type: string
                        valueFrom:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  envFrom:
                    description: Sources of environment variables, as in a container. Storage and Hub credentials usually
                      come this way.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The pods' service account, for workload identity. Its Kubernetes API token is not mounted.
                  securityContext:
                    properties:
                      runAsUser:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      runAsGroup:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      runAsNonRoot:
                        type: boolean
                        enum:
                        - true
                      fsGroup:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      fsGroupChangePolicy:
                        enum:
                        - Always
                        - OnRootMismatch
                        type: string
                      supplementalGroups:
                        items:
                          maximum: 2147483647
                          minimum: 0
                          type: integer
                        type: array
                      seLinuxOptions:
                        additionalProperties:
                          type: string
                        type: object
                      seccompProfile:
                        properties:
                          type:
                            enum:
                            - RuntimeDefault
                            - Localhost
                            type: string
                          localhostProfile:
                            type: string
                        required:
                        - type
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: The pods' security context, laid over user, group and `fsGroup` 65532 with the runtime's
                      seccomp profile.
                    x-kubernetes-preserve-unknown-fields: true
                  tolerations:
                    description: The taints that the pods tolerate, as in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  priorityClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The pods' priority class.
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels to add to the pods.
                    type: object
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations to add to the pods.
                    type: object
                  jobLabels:
                    additionalProperties:
                      type: string
                    description: Labels to add to the Jobs of every stage.
                    type: object
                  jobAnnotations:
                    additionalProperties:
                      type: string
                    description: Annotations to add to the Jobs of every stage.
                    type: object
                  initContainers:
                    description: 'Containers to run before each stage, within the `restricted` level. `restartPolicy: Always`
                      makes a sidecar.'
                    items:
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                        image:
                          maxLength: 1024
                          minLength: 1
                          type: string
                        imagePullPolicy:
                          enum:
                          - Always
                          - IfNotPresent
                          - Never
                          type: string
                        command:
                          items:
                            type: string
                          type: array
                        args:
                          items:
                            type: string
                          type: array
                        workingDir:
                          type: string
                        env:
                          items:
                            properties:
                              name:
                                maxLength: 253
                                minLength: 1
                                type: string
                              value:
                                type: string
                              valueFrom:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                            required:
                            - name
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        envFrom:
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        volumeMounts:
                          items:
                            properties:
                              name:
                                maxLength: 253
                                minLength: 1
                                type: string
                              mountPath:
                                pattern: ^/
                                type: string
                              readOnly:
                                type: boolean
                              subPath:
                                type: string
                              subPathExpr:
                                type: string
                            required:
                            - name
                            - mountPath
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        resources:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        restartPolicy:
                          type: string
                          enum:
                          - Always
                        startupProbe:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        securityContext:
                          properties:
                            runAsUser:
                              maximum: 2147483647
                              minimum: 1
                              type: integer
                            runAsGroup:
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            runAsNonRoot:
                              type: boolean
                              enum:
                              - true
                            readOnlyRootFilesystem:
                              type: boolean
                              description: 'Default: true.'
                            allowPrivilegeEscalation:
                              type: boolean
                              enum:
                              - false
                              description: 'Default: false.'
                            capabilities:
                              properties:
                                drop:
                                  items:
                                    type: string
                                    enum:
                                    - ALL
                                  maxItems: 1
                                  minItems: 1
                                  type: array
                                  description: 'Default: [ALL].'
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            seccompProfile:
                              properties:
                                type:
                                  enum:
                                  - RuntimeDefault
                                  - Localhost
                                  type: string
                                localhostProfile:
                                  type: string
                              required:
                              - type
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      - image
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 16
                    type: array
                  volumes:
                    description: The pods' volumes, of the types that the `restricted` level allows.
                    items:
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                        configMap:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        csi:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        downwardAPI:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        emptyDir:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        ephemeral:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        persistentVolumeClaim:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        projected:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        secret:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '[has(self.configMap), has(self.csi), has(self.downwardAPI), has(self.emptyDir), has(self.ephemeral),
                          has(self.persistentVolumeClaim), has(self.projected), has(self.secret)].filter(x, x).size() == 1'
                        message: a volume has exactly one of configMap, csi, downwardAPI, emptyDir, ephemeral, persistentVolumeClaim,
                          projected, secret
                    maxItems: 64
                    type: array
                  volumeMounts:
                    description: Where the volumes are mounted. A mount at `/tmp` replaces the scratch volume that holds downloads.
                    items:
                      properties:
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                        mountPath:
                          pattern: ^/
                          type: string
                        readOnly:
                          type: boolean
                        subPath:
                          type: string
                        subPathExpr:
                          type: string
                      required:
                      - name
                      - mountPath
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 64
                    type: array
                  nodeSelector:
                    additionalProperties:
                      type: string
                    description: Labels of the nodes that may run the training pods.
                    type: object
                  affinity:
                    type: object
                    description: The training pods' affinity, as in a pod.
                    x-kubernetes-preserve-unknown-fields: true
                  topologySpreadConstraints:
                    description: How the training pods are spread, as in a pod. One with no `labelSelector` counts this job's
                      training pods.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  runtimeClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The training pods' runtime class.
                  schedulerName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The scheduler of the training pods.
                  terminationGracePeriodSeconds:
                    description: 'How long a training pod has to save once it is told to stop. Default: 120.'
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                description: Settings for the job's pods.
                x-kubernetes-preserve-unknown-fields: true
              suspend:
                description: 'Checkpoint and release the GPUs, until this is false again. Default: false.'
                type: boolean
              pauseAtStep:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Checkpoint and suspend after this step, on the full run's schedule. Raise or remove it to go
                  on.
              maxRetries:
                description: 'How often a crashed stage is tried again. Preemption, eviction and suspension do not count.
                  Default: 3.'
                maximum: 2147483647
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: A limit on the pods' running time over all attempts, with init containers and without queueing
                  or suspension.
              startTimeoutSeconds:
                description: 'How long some training pods may hold GPUs while the others cannot start. All are then freed
                  and tried again. Default: 900.'
                maximum: 2147483647
                minimum: 1
                type: integer
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: When to remove a finished job's Jobs and pods. The FineTuneJob stays.
            required:
            - model
            - datasets
            - output
            type: object
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: '!(has(self.scoring) || has(self.sweep)) || (has(self.evaluation) && has(self.evaluation.fraction)) ||
                (has(self.evaluation) && (has(self.evaluation.datasets) && size(self.evaluation.datasets) > 0))'
              message: scoring and sweep need rows that are held out; set evaluation.fraction or evaluation.datasets
            - rule: '!has(self.sweep) || !has(self.sweep.metric) || self.sweep.metric == ''evalLoss'' || (has(self.scoring)
                && has(self.scoring.graders) && self.scoring.graders.exists(g, g.name == self.sweep.metric))'
              message: sweep.metric must be evalLoss, or the name of one of scoring.graders
            - rule: '!(has(self.sweep) && has(self.pauseAtStep))'
              message: a sweep cannot have pauseAtStep; use suspend to stop it for a while
            - rule: '!(has(self.sweep) && ((has(self.sweep.seed) && size(self.sweep.seed) > 0)) && (!(has(self.evaluation)
                && (has(self.evaluation.datasets) && size(self.evaluation.datasets) > 0))))'
              message: sweep.seed needs evaluation.datasets, as each seed would hold out other rows
            - rule: '!(has(self.sweep) && ((has(self.sweep.epochs) && size(self.sweep.epochs) > 0)) && (has(self.training)
                && has(self.training.maxSteps)))'
              message: set sweep.epochs or training.maxSteps, not both
            - rule: '!(has(self.sweep) && ((has(self.sweep.rank) && size(self.sweep.rank) > 0) || (has(self.sweep.alpha) &&
                size(self.sweep.alpha) > 0)) && (has(self.lora) && has(self.lora.initFrom)))'
              message: lora.initFrom fixes the rank and alpha, so a sweep cannot try others
            - rule: '!(self.datasets.exists(d, !(has(self.method) && (has(self.method.dpo) || has(self.method.kto))) && ((has(d.columns)
                && has(d.columns.chosen)) || (has(d.template) && has(d.template.chosen)))) || (has(self.evaluation) && (has(self.evaluation.datasets)
                && size(self.evaluation.datasets) > 0) && self.evaluation.datasets.exists(d, !(has(self.method) && (has(self.method.dpo)
                || has(self.method.kto))) && ((has(d.columns) && has(d.columns.chosen)) || (has(d.template) && has(d.template.chosen))))))'
              message: '`chosen` in a data set''s columns or template needs `method: {dpo: {}}`'
            - rule: '!(self.datasets.exists(d, !(has(self.method) && (has(self.method.dpo) || has(self.method.kto))) && ((has(d.columns)
                && has(d.columns.rejected)) || (has(d.template) && has(d.template.rejected)))) || (has(self.evaluation) &&
                (has(self.evaluation.datasets) && size(self.evaluation.datasets) > 0) && self.evaluation.datasets.exists(d,
                !(has(self.method) && (has(self.method.dpo) || has(self.method.kto))) && ((has(d.columns) && has(d.columns.rejected))
                || (has(d.template) && has(d.template.rejected))))))'
              message: '`rejected` in a data set''s columns or template needs `method: {dpo: {}}`'
            - rule: '!(self.datasets.exists(d, !(has(self.method) && (has(self.method.kto))) && ((has(d.columns) && has(d.columns.desirable))
                || (has(d.template) && has(d.template.desirable)))) || (has(self.evaluation) && (has(self.evaluation.datasets)
                && size(self.evaluation.datasets) > 0) && self.evaluation.datasets.exists(d, !(has(self.method) && (has(self.method.kto)))
                && ((has(d.columns) && has(d.columns.desirable)) || (has(d.template) && has(d.template.desirable))))))'
              message: '`desirable` in a data set''s columns or template needs `method: {kto: {}}`'
            - rule: '!(self.datasets.exists(d, !(has(self.method) && (has(self.method.dpo) || has(self.method.grpo))) && has(d.template)
                && !has(d.template.text) && !has(d.template.completion) && !has(d.template.chosen)) || (has(self.evaluation)
                && (has(self.evaluation.datasets) && size(self.evaluation.datasets) > 0) && self.evaluation.datasets.exists(d,
                !(has(self.method) && (has(self.method.dpo) || has(self.method.grpo))) && has(d.template) && !has(d.template.text)
                && !has(d.template.completion) && !has(d.template.chosen))))'
              message: in a data set's template, set prompt and completion (and optionally system), or text alone
            - rule: '!(self.datasets.exists(d, (has(self.method) && (has(self.method.dpo))) && ((has(d.template) && !has(d.template.chosen))
                || (has(d.columns) && has(d.columns.completion)))) || (has(self.evaluation) && (has(self.evaluation.datasets)
                && size(self.evaluation.datasets) > 0) && self.evaluation.datasets.exists(d, (has(self.method) && (has(self.method.dpo)))
                && ((has(d.template) && !has(d.template.chosen)) || (has(d.columns) && has(d.columns.completion))))))'
              message: method.dpo needs two answers; in a data set's columns or template, set chosen and rejected, and no
                completion
            - rule: '!(self.datasets.exists(d, has(self.method) && ((has(d.trainOn) && d.trainOn == ''all'') || (has(d.onTooLong)
                && d.onTooLong == ''split''))) || (has(self.evaluation) && (has(self.evaluation.datasets) && size(self.evaluation.datasets)
                > 0) && self.evaluation.datasets.exists(d, has(self.method) && ((has(d.trainOn) && d.trainOn == ''all'') ||
                (has(d.onTooLong) && d.onTooLong == ''split'')))))'
              message: 'a method learns from whole answers to prompts; remove `trainOn: all` and `onTooLong: split`'
            - rule: '!((has(self.method) && (has(self.method.kto))) && (has(self.sweep) && (has(self.sweep.batchSize) && size(self.sweep.batchSize)
                > 0) ? 1 in self.sweep.batchSize : has(self.training) && has(self.training.batchSize) && self.training.batchSize
                == 1))'
              message: method.kto pairs each prompt with another row's answer, so it needs a batchSize of 2 or more
            - rule: '!(has(self.sweep) && ((has(self.sweep.beta) && size(self.sweep.beta) > 0)) && (!has(self.method) || !has(self.sweep.metric)
                || self.sweep.metric == ''evalLoss''))'
              message: sweep.beta needs a method, and a grader as sweep.metric, since losses of different beta do not compare
            - rule: '!(has(self.sweep) && ((has(self.sweep.beta) && size(self.sweep.beta) > 0)) && ((has(self.method) && (has(self.method.dpo)
                || has(self.method.kto))) && self.sweep.beta.exists(b, double(b) == 0.0)))'
              message: under DPO and KTO, sweep.beta must be above 0
          status:
            properties:
              observedGeneration:
                description: 'The generation of the spec that this status describes. Default: -1.'
                type: integer
              lastHandledRequestedAt:
                type: string
                description: The last value of the `lorakeet.dev/requestedAt` annotation that was acted on.
              phase:
                enum:
                - Checking
                - Pending
                - Running
                - Scoring
                - Exporting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job is.
              conditions:
                description: '`Ready`, `Reconciling` and `Stalled` for GitOps; `Succeeded` and `Failed` for `kubectl wait`;
                  `Checkpointed`.'
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              runId:
                type: string
                description: The run's folder under `output.uri`. Until a sweep has a winner, this is the sweep's own.
              data:
                properties:
                  examples:
                    description: 'The number of training examples. Default: 0.'
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  tokens:
                    description: 'The number of tokens in the training examples. Default: 0.'
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  targetTokens:
                    description: 'The number of those tokens that count in the loss. It is 0 under GRPO, whose rows are prompts.
                      Default: 0.'
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  truncated:
                    description: 'Rows that were cut short, evaluation rows included. Default: 0.'
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  skipped:
                    description: 'Rows that were left out, evaluation rows included. Default: 0.'
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  evalExamples:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The number of evaluation examples.
                  images:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The number of different images, those of evaluation rows included.
                type: object
                description: What the check found.
                x-kubernetes-preserve-unknown-fields: true
              estimate:
                properties:
                  gpus:
                    type: integer
                    description: The GPUs on each node, where `resources.gpuMemory` let the check plan.
                  strategy:
                    enum:
                    - replicate
                    - split
                    - shard
                    type: string
                    description: The strategy that it planned for them.
                  gpuMemory:
                    type: string
                    description: The least memory that each GPU needs. Training uses more where there is more, to go faster.
                  hostMemory:
                    description: The host memory that each training pod needs.
                    type: string
                required:
                - hostMemory
                type: object
                description: The memory that training needs.
                x-kubernetes-preserve-unknown-fields: true
              checkpoint:
                properties:
                  step:
                    description: The step that was saved. A later one may exist, since resuming asks the store.
                    type: integer
                  uri:
                    description: The checkpoint's folder.
                    type: string
                required:
                - step
                - uri
                type: object
                description: The last checkpoint that was reported.
                x-kubernetes-preserve-unknown-fields: true
              progress:
                properties:
                  step:
                    description: Optimizer steps done.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  totalSteps:
                    description: Optimizer steps planned.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  percent:
                    description: 'The share of the steps that is done. Default: 0.'
                    maximum: 100
                    minimum: 0
                    type: integer
                  epoch:
                    type: number
                    description: Passes over the data so far.
                  loss:
                    type: number
                    description: The last step's loss.
                  evalLoss:
                    type: number
                    description: The last evaluation's loss; at the end, that of the shipped adapter.
                  reward:
                    type: number
                    description: Under GRPO, the mean reward of the last step's answers.
                  rewardAccuracy:
                    type: number
                    description: Under DPO and KTO, the share of the last step's rows that the adapter ranks rightly.
                  tokensPerSecond:
                    type: number
                    description: The training speed over recent steps. No padding is counted.
                  secondsRemaining:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The training time that is left at the recent speed.
                  updatedAt:
                    format: date-time
                    type: string
                    description: When the trainer measured this.
                  summary:
                    maxLength: 64
                    type: string
                    description: Steps and percentage, for `kubectl get`.
                  timeLeft:
                    maxLength: 64
                    type: string
                    description: The time that is left as text, for `kubectl get`.
                  lossCurve:
                    maxLength: 400
                    pattern: ^[-+0-9.e ]*$
                    type: string
                    description: The loss so far in up to 40 evenly spaced numbers, for `lorakeet watch`.
                required:
                - step
                - totalSteps
                type: object
                description: How far training is.
                x-kubernetes-preserve-unknown-fields: true
              scores:
                items:
                  properties:
                    name:
                      description: The grader.
                      type: string
                    value:
                      description: The adapter's mean over the rows.
                      type: number
                    low:
                      description: The lower end of its 95% interval, from a seeded bootstrap over the rows.
                      type: number
                    high:
                      description: The upper end of that interval.
                      type: number
                    base:
                      description: The base model's mean.
                      type: number
                    published:
                      type: number
                      description: The mean of the run that was in `latest.json`, where the gate compares with it.
                    rows:
                      description: The number of rows that were scored.
                      maximum: 9007199254740992
                      minimum: 0
                      type: integer
                  required:
                  - name
                  - value
                  - low
                  - high
                  - base
                  - rows
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: What each grader gave the run, whether or not it passed the gate.
              scoreSummary:
                type: string
                description: The first score as text, for `kubectl get -o wide`.
              trials:
                items:
                  properties:
                    runId:
                      description: The id that a plain run of its values has.
                      type: string
                    values:
                      description: Its value for each setting that the sweep tries.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    step:
                      description: The steps that it has been trained for.
                      maximum: 9007199254740992
                      minimum: 0
                      type: integer
                    metric:
                      type: number
                      description: Its last value of `sweep.metric`.
                    state:
                      description: Where it is. Halving leaves a trial `Stopped`, with a checkpoint.
                      enum:
                      - Pending
                      - Running
                      - Stopped
                      - Diverged
                      - Finished
                      - Won
                      type: string
                  required:
                  - runId
                  - values
                  - step
                  - state
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: The sweep's trials.
              adapter:
                properties:
                  uri:
                    description: The folder with the PEFT adapter.
                    type: string
                  sha256:
                    description: The digest of its `adapter_model.safetensors`.
                    pattern: ^[0-9a-f]{64}$
                    type: string
                required:
                - uri
                - sha256
                type: object
                description: The last adapter that was promoted.
                x-kubernetes-preserve-unknown-fields: true
              exported:
                properties:
                  merged:
                    type: string
                    description: The folder with the merged model.
                  gguf:
                    type: string
                    description: The GGUF file.
                  published:
                    description: The URIs that hold the run. That of a versioned target has the run id in it.
                    items:
                      type: string
                    type: array
                  digests:
                    additionalProperties:
                      type: string
                    type: object
                    description: The digest of each image, by its URI in `published`.
                type: object
                description: What `output.merge`, `output.gguf` and `output.publish` have made of that adapter.
                x-kubernetes-preserve-unknown-fields: true
              warnings:
                items:
                  description: A notice is something that the user should know although the job goes on. It becomes a warning
                    Event.
                  properties:
                    reason:
                      description: The kind of warning.
                      pattern: ^[A-Z][A-Za-z]{0,40}$
                      type: string
                    message:
                      description: The cause and the fix.
                      maxLength: 1000
                      type: string
                  required:
                  - reason
                  - message
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
                description: The current request's warnings. One with the reason `MoreWarnings` counts those that only a log
                  has.
              restarts:
                description: 'How often a stage was started again, for any cause. Default: 0.'
                type: integer
              startTime:
                format: date-time
                type: string
                description: When work on the current request began.
              completionTime:
                format: date-time
                type: string
                description: When the current request succeeded or failed.
              ledger:
                description: The operator's own records, which are not an interface.
                properties:
                  request:
                    type: string
                    description: A hash of the current request.
                  checked:
                    type: string
                    description: The hash of the last request whose check passed.
                  finished:
                    type: string
                    description: The hash of the last request whose run finished.
                  stored:
                    type: string
                    description: The hash of a run that is known to be committed, although its training pods may still be
                      generating answers.
                  answered:
                    type: string
                    description: The key of the answers that have been generated for the finished run.
                  promoted:
                    type: string
                    description: The hash of the last request that passed the score stage.
                  sweep:
                    type: string
                    description: The id of the sweep's own folder, if the checked request has a sweep.
                  exported:
                    description: A hash for each export of that request that is done.
                    items:
                      type: string
                    type: array
                  outputUri:
                    type: string
                    description: The `output.uri` of the checked request.
                  footprint:
                    description: The sizes that the check measured, from which the estimate and the plan are computed.
                    properties:
                      blockCount:
                        description: The number of decoder blocks.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      blockWeights:
                        description: All blocks' frozen weights, as stored.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      largestBlock:
                        description: The frozen weights of the largest block.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      unevenBlocks:
                        description: The frozen weights of each block, where they differ.
                        items:
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        maxItems: 128
                        type: array
                      nf4Weights:
                        description: 'What `blockWeights` would be in nf4. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      otherWeights:
                        description: The embeddings, the head and the like, which are never quantized, offloaded or sharded.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      download:
                        description: 'The weight files, taken to be 16-bit where they are not quantized. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      expanded:
                        description: 'What the files would take in 16 bits, if they are quantized. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      mergeBuffers:
                        description: 'The host memory that a merge takes for experts: their adapters, and the largest tensor
                          that holds many. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      largestMatrix:
                        description: The largest frozen matrix, which is expanded for a moment when it is quantized or offloaded.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      largestGroup:
                        description: 'The most experts that a GPU expands together, if they are quantized. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      loadBuffers:
                        description: 'The host memory that loading takes for a moment, to assemble or convert the largest
                          tensor. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      trainableParameters:
                        description: The number of values that are trained.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      linearParameters:
                        description: 'How many of those are in the adapters of linear layers, and are cast to 16 bits. Default:
                          0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      weightCopies:
                        description: 'The copies of whole weights that a pass makes for modules that are trained in full,
                          and for new tokens. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      doraCopies:
                        description: 'The copies of a frozen matrix that peft''s own DoRA makes for a moment. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      blockActivations:
                        description: What one block keeps of one token for the backward pass.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      blockGradients:
                        description: 'What one block''s backward pass adds to that for a moment. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      blockInput:
                        description: What a block that is recomputed keeps of one token instead.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      tiledBlock:
                        description: 'The most that a block holds of one token, besides one tile''s work, when it is recomputed
                          in tiles. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      savedByCompiling:
                        description: 'How much less one block keeps of one token when its element-wise work is compiled. Default:
                          0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      withoutFlash:
                        description: 'What one block keeps of one token besides, if the spec turns flash attention down. Default:
                          0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      attentionMask:
                        description: 'What one block keeps of one pair of tokens, if the model attends through a mask. Default:
                          0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      attentionScores:
                        description: 'What one block''s eager attention keeps of one pair of tokens. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      scoreGradients:
                        description: 'What its backward pass adds to that for a moment. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      eagerOnly:
                        description: 'Whether the model takes eager attention whatever the spec asks for. Default: false.'
                        type: boolean
                      largestTile:
                        description: 'The most that a tile of attention takes for a moment, if a soft cap or sinks put tiles
                          in the place of sdpa. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      tileScores:
                        description: 'What such a tile takes for one pair of tokens. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      tilesOnly:
                        description: 'Whether the model takes those tiles even if the spec allows flash attention. Default:
                          false.'
                        type: boolean
                      logits:
                        description: The logits of one target.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      vocabulary:
                        description: 'The number of those logits, if the head can be computed in tiles. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      trainsHead:
                        description: 'Whether any of the head is trained, so that computing it in tiles takes a second product.
                          Default: false.'
                        type: boolean
                      logitCopies:
                        description: 'How many tensors of that size the loss holds at once. Default: 2.'
                        maximum: 8
                        minimum: 1
                        type: integer
                      longestTokens:
                        description: The number of tokens in the longest example.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      stepTokens:
                        description: The number of tokens in an average step.
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      stepExamples:
                        description: 'The number of examples in a step. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      largestStepTokens:
                        description: 'The number of tokens in a step of the longest examples. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      targetShare:
                        description: The share of all tokens that are targets.
                        maximum: 1
                        minimum: 0
                        type: number
                      mostTargets:
                        description: 'The largest number of targets in an example. Default: 0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      samplingCache:
                        description: 'The keys and values of the longest answer that GRPO samples, with its prompt. Default:
                          0.'
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      imageWork:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: What the vision tower takes for a moment, for the largest image. All of these are unset
                          without images.
                      imageTokenWork:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: What it takes instead for each token of a micro-batch, if the images go through it together.
                      imageActivations:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: What the tower keeps for the backward pass, with the images' features, for each token
                          of a micro-batch.
                      imageTokens:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: The number of tokens in the largest image, if a smaller one would have fewer.
                      imageFiles:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: The images' files, which are stored with the tokens.
                      imageCache:
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                        description: The images' features that a node keeps on its disk.
                    required:
                    - blockCount
                    - blockWeights
                    - largestBlock
                    - otherWeights
                    - largestMatrix
                    - trainableParameters
                    - blockActivations
                    - blockInput
                    - logits
                    - longestTokens
                    - stepTokens
                    - targetShare
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  measuredForGpus:
                    description: 'Whether the footprint is known to hold a GPU''s sizes, which `resources.gpuMemory` needs.
                      Default: false.'
                    type: boolean
                  settled:
                    additionalProperties:
                      type: integer
                    description: For each stage, how many of its Jobs have ended and been accounted for.
                    type: object
                  crashes:
                    additionalProperties:
                      type: integer
                    description: For each stage, how many of its endings count against `maxRetries`.
                    type: object
                  setbacks:
                    description: 'This many attempts in a row have ended without progress. They set the back-off. Default:
                      0.'
                    type: integer
                  startTimeouts:
                    description: 'This many attempts have met `startTimeoutSeconds` since the last progress. They set a back-off
                      of their own. Default: 0.'
                    type: integer
                  notBefore:
                    format: date-time
                    type: string
                    description: When the back-off ends.
                  lastSetback:
                    type: string
                    description: This message says why the last attempt ended.
                  runningSeconds:
                    description: 'The running time of the pods that have ended. Default: 0.'
                    type: integer
                  runningSince:
                    format: date-time
                    type: string
                    description: When the pods that run now started.
                  gpuSeconds:
                    description: 'The training pods'' GPU time before `gpusSince`, over the job''s whole life. Default: 0.'
                    type: integer
                  gpusHeld:
                    description: 'The number of GPUs that the training pods hold on their nodes. Default: 0.'
                    type: integer
                  gpuPods:
                    description: 'The number of those pods. Default: 0.'
                    type: integer
                  gpusSince:
                    format: date-time
                    type: string
                    description: Since when they have held that many. `gpuSeconds` has the time before.
                  statedLoss:
                    type: string
                    description: A hash of the last loss of steps that was announced.
                  statedRemovals:
                    items:
                      type: string
                    type: array
                    description: A hash for each unfinished export whose removal of runs was announced.
                  unreadable:
                    description: 'Whether the job is `Failed` only because the operator could not read its spec. Default:
                      false.'
                    type: boolean
                  notices:
                    description: The reason and the message's hash of each warning that has been made an Event.
                    items:
                      type: string
                    type: array
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: metadata.name may have at most 63 characters

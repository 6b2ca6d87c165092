from flagprompt.cloze.filling import Template as Template

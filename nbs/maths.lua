-- The book's formulas are MathML, which needs no download. This filter mends what browsers draw badly.

local function respell(formula)
  formula.text = formula.text
    :gsub("\\[Bb]igl", "\\left") -- a bracket of fixed size shrinks when it has an exponent
    :gsub("\\[Bb]igr", "\\right")
    :gsub("'", "\\text{′}") -- the glyph is raised already, and is lost in a superscript
    :gsub("\\|", "\\Vert ")
    :gsub("%*", "\\text{∗}")
    :gsub("(%w)\\log", "%1\\,\\log")
    :gsub("\\log ", "\\log\\,")
    :gsub("\\log\\([mf])", "\\log\\,\\%1")
    :gsub("\\arg\\max", "\\arg\\,\\max")
  return formula
end

local function keep_punctuation(line)
  for i = #line - 1, 1, -1 do
    if line[i].t == "Math" and line[i].mathtype == "InlineMath" and line[i + 1].t == "Str" then
      line[i] = pandoc.Span({ line[i], line:remove(i + 1) }, { class = "text-nowrap" })
    end
  end
  return line
end

return { { Math = respell }, { Inlines = keep_punctuation } }

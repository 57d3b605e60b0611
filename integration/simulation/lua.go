package simulation

import (
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"strings"
	"sync"

	lua "github.com/yuin/gopher-lua"
	"github.com/yuin/gopher-lua/parse"
)

// An interpreter runs the scripts of all the nodes of one run. miniredis would
// build a new one for each call, which costs many times more than the script.
type interpreter struct {
	state *lua.LState
	node  *node // whose script is running
}

type script struct {
	digest string
	code   *lua.FunctionProto
}

var compiled sync.Map // of *script, by source

func digest(text string) string {
	sum := sha1.Sum([]byte(text))
	return hex.EncodeToString(sum[:])
}

// load adds a script to the node's cache, and returns its digest.
func (n *node) load(source string) string {
	cached, ok := compiled.Load(source)
	if !ok {
		text := source
		if strings.HasPrefix(text, "#!") { // Redis's line of flags
			text = "--" + text
		}
		chunk, err := parse.Parse(strings.NewReader(text), "script")
		s := &script{digest: digest(source)}
		if err == nil {
			s.code, err = lua.Compile(chunk, "script")
		}
		if err != nil {
			panic(fmt.Sprintf("a script does not compile: %v", err))
		}
		cached, _ = compiled.LoadOrStore(source, s)
	}
	s := cached.(*script)
	n.scripts[s.digest] = s
	return s.digest
}

func newInterpreter() *interpreter {
	l := lua.NewState(lua.Options{SkipOpenLibs: true})
	for _, open := range []lua.LGFunction{lua.OpenBase, lua.OpenTable, lua.OpenString, lua.OpenMath} {
		l.Push(l.NewFunction(open))
		l.Call(0, 0)
	}
	in := &interpreter{state: l}
	result := func(of func(*lua.LState) lua.LValue) lua.LGFunction {
		return func(l *lua.LState) int { l.Push(of(l)); return 1 }
	}
	l.SetGlobal("redis", l.SetFuncs(l.NewTable(), map[string]lua.LGFunction{
		"pcall": result(in.call),
		"call": result(func(l *lua.LState) lua.LValue {
			answer := in.call(l)
			if table, ok := answer.(*lua.LTable); ok && table.RawGetString("err") != lua.LNil {
				l.Error(table, 0)
			}
			return answer
		}),
		"error_reply":   result(func(l *lua.LState) lua.LValue { return in.field("err", l.CheckString(1)) }),
		"status_reply":  result(func(l *lua.LState) lua.LValue { return in.field("ok", l.CheckString(1)) }),
		"sha1hex":       result(func(l *lua.LState) lua.LValue { return lua.LString(digest(l.CheckString(1))) }),
		"acl_check_cmd": result(func(*lua.LState) lua.LValue { return lua.LTrue }),
	}))
	in.rememberMatches()
	return in
}

// rememberMatches puts a cache before string.match. The scripts read the same
// records again and again, and gopher-lua compiles the pattern each time.
func (in *interpreter) rememberMatches() {
	library := in.state.GetGlobal("string").(*lua.LTable)
	match := library.RawGetString("match").(*lua.LFunction).GFunction
	results := map[[3]lua.LValue][]lua.LValue{}
	library.RawSetString("match", in.state.NewFunction(func(l *lua.LState) int {
		key := [3]lua.LValue{l.Get(1), l.Get(2), l.Get(3)}
		values, known := results[key]
		if !known {
			for i := match(l); i > 0; i-- {
				values = append(values, l.Get(-i))
			}
			if values == nil { // gopher-lua returns nothing for no match, where Lua returns nil
				values = []lua.LValue{lua.LNil}
			}
			results[key] = values
		}
		for _, value := range values {
			l.Push(value)
		}
		return len(values)
	}))
}

// run takes the arguments of EVAL that follow the script.
func (in *interpreter) run(n *node, s *script, args []string) string {
	l, keys := in.state, 1+number(args[0])
	in.node = n
	for name, texts := range map[string][]string{"KEYS": args[1:keys], "ARGV": args[keys:]} {
		table := l.CreateTable(len(texts), 0)
		for _, text := range texts {
			table.Append(lua.LString(text))
		}
		l.SetGlobal(name, table)
	}
	l.Push(l.NewFunctionFromProto(s.code))
	if err := l.PCall(0, 1, nil); err != nil {
		thrown := err.(*lua.ApiError).Object //nolint:errorlint // PCall returns no other
		if _, ok := thrown.(*lua.LTable); !ok {
			thrown = in.field("err", "ERR "+thrown.String())
		}
		return encode(thrown)
	}
	defer l.Pop(1)
	return encode(l.Get(-1))
}

func (in *interpreter) call(l *lua.LState) lua.LValue {
	args := make([]string, l.GetTop())
	for i := range args {
		args[i] = l.CheckString(i + 1)
	}
	answer, _ := in.decode(in.node.execute(nil, args))
	return answer
}

func (in *interpreter) field(name, text string) *lua.LTable {
	table := in.state.CreateTable(0, 1)
	table.RawSetString(name, lua.LString(text))
	return table
}

// decode and encode convert between RESP2 and Lua, by the rules of Redis.
func (in *interpreter) decode(text string) (value lua.LValue, rest string) {
	head, rest, _ := strings.Cut(text[1:], "\r\n")
	switch text[0] {
	case '+':
		return in.field("ok", head), rest
	case '-':
		return in.field("err", head), rest
	}
	switch n := number(head); {
	case text[0] == ':':
		return lua.LNumber(n), rest
	case n < 0:
		return lua.LFalse, rest
	case text[0] == '$':
		return lua.LString(rest[:n]), rest[n+2:]
	default:
		table := in.state.CreateTable(n, 0)
		for range n {
			value, rest = in.decode(rest)
			table.Append(value)
		}
		return table, rest
	}
}

func encode(value lua.LValue) string {
	switch value := value.(type) {
	case lua.LNumber:
		return integer(int(value))
	case lua.LString:
		return bulk(string(value))
	case *lua.LTable:
		if text, ok := value.RawGetString("err").(lua.LString); ok {
			return "-" + string(text) + "\r\n"
		}
		if text, ok := value.RawGetString("ok").(lua.LString); ok {
			return "+" + string(text) + "\r\n"
		}
		var items []string
		for i := 1; value.RawGetInt(i) != lua.LNil; i++ {
			items = append(items, encode(value.RawGetInt(i)))
		}
		return array(items...)
	}
	if value == lua.LTrue {
		return integer(1)
	}
	return "$-1\r\n"
}

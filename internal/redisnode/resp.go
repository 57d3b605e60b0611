package redisnode

import (
	"bytes"
	"errors"
	"strconv"
)

// This file has as much of RESP2, the protocol of Redis, as a run of the script needs.

var errNotRESP = errors.New("redis: the reply is not in the protocol of Redis")

// A request is commands as they go over the wire.
type request []byte

// command starts one of n words.
func (r request) command(n int) request { return r.line('*', n) }

func (r request) line(kind byte, n int) request {
	return append(strconv.AppendInt(append(r, kind), int64(n), 10), "\r\n"...)
}

// word adds the concatenation of parts.
func (r request) word(parts ...string) request {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	r = r.line('$', size)
	for _, part := range parts {
		r = append(r, part...)
	}
	return append(r, "\r\n"...)
}

func (r request) number(n int64) request { return r.word(strconv.FormatInt(n, 10)) }

// words adds a whole command.
func (r request) words(words ...string) request {
	r = r.command(len(words))
	for _, word := range words {
		r = r.word(word)
	}
	return r
}

// A replyError is a server's answer to a command that has failed.
type replyError string

func (e replyError) Error() string { return string(e) }
func (replyError) RedisError()     {}

// An element is a simple value, or the head of an array.
type element struct {
	kind   byte
	text   []byte
	number int64 // an integer, or a length, which is negative for nil
	size   int   // on the wire; 0 if it has not all come
}

func firstElement(data []byte) (e element, err error) {
	if len(data) > 0 && bytes.IndexByte([]byte("+-:$*"), data[0]) < 0 {
		return e, errNotRESP
	}
	end := bytes.IndexByte(data, '\n')
	if end < 0 {
		return e, nil
	}
	e = element{kind: data[0], text: data[1:max(end-1, 1)], size: end + 1}
	if e.kind == '+' || e.kind == '-' {
		return e, nil
	}
	if e.number, err = strconv.ParseInt(string(e.text), 10, 64); err != nil {
		return e, errNotRESP
	}
	if e.kind == '$' && e.number >= 0 {
		if int64(len(data)-e.size-2) < e.number {
			return element{}, nil
		}
		e.text = data[e.size:][:e.number]
		e.size += len(e.text) + 2
	}
	return e, nil
}

// An inbox gathers replies, which can come in any number of pieces.
type inbox struct {
	data    []byte
	scanned int   // the size of the whole elements in data
	missing int64 // the elements that are known to follow those
}

// complete reports whether all that is awaited has come.
func (in *inbox) complete() (bool, error) {
	for in.missing > 0 {
		e, err := firstElement(in.data[in.scanned:])
		if err != nil || e.size == 0 {
			return false, err
		}
		if in.scanned, in.missing = in.scanned+e.size, in.missing-1; e.kind == '*' {
			in.missing += min(max(e.number, 0), 1<<31)
		}
	}
	if in.scanned != len(in.data) { // the next request would take the rest for its reply
		return false, errNotRESP
	}
	return true, nil
}

// decodeAll reads n whole values. They have the types that go-redis gives: int64,
// string, error, nil, and slices of those.
func decodeAll(data []byte, n int) (values []any, rest []byte) {
	values = make([]any, n)
	for i := range values {
		e, _ := firstElement(data)
		switch data = data[e.size:]; {
		case e.kind == ':':
			values[i] = e.number
		case e.kind == '-':
			values[i] = replyError(e.text)
		case e.number < 0:
		case e.kind == '*':
			values[i], data = decodeAll(data, int(e.number))
		default:
			values[i] = string(e.text)
		}
	}
	return values, data
}

package conformance

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/dlock/dlock/internal/faultnet"
)

// A process is the parent's end of a child.
type process struct {
	e       *env
	cmd     *exec.Cmd
	replies chan message  // closed when the child has exited
	stderr  bytes.Buffer  // complete by then
	exited  chan struct{} // closed with replies

	mu sync.Mutex
	in *json.Encoder
}

func (e *env) needProcesses() {
	e.needURL()
	if !childMainCalled.Load() {
		e.skip("TestMain does not call conformance.ChildMain")
	}
}

func (e *env) needFreezing() {
	if e.needProcesses(); freezeSignal == nil {
		e.skip("this system cannot freeze a process")
	}
}

// process starts a child with an open client. It is killed when the case ends.
func (e *env) process() *process {
	self, err := os.Executable()
	e.must(err, "finding the test binary")
	p := &process{e: e, replies: make(chan message, 1), exited: make(chan struct{})}
	p.cmd = exec.CommandContext(e.ctx, self, "-test.run=^$")
	p.cmd.Env = append(os.Environ(), childVar+"=1", "GORACE=halt_on_error=1")
	p.cmd.Stderr = &p.stderr
	isolate(p.cmd)
	stdin, err := p.cmd.StdinPipe()
	e.must(err, "making a pipe")
	stdout, err := p.cmd.StdoutPipe()
	e.must(err, "making a pipe")
	p.in = json.NewEncoder(stdin)
	e.must(p.cmd.Start(), "starting a child process")
	go p.listen(json.NewDecoder(stdout))
	e.cleanup(func() { <-p.exited })

	setup := &childSetup{URL: e.h.URL, Settings: e.settings, Routed: e.h.Dial != nil}
	p.expect(message{Verb: verbOpen, Setup: setup}, "", 10*prompt)
	return p
}

func (p *process) listen(out *json.Decoder) {
	defer close(p.exited)
	defer close(p.replies)
	proxy := faultnet.New(p.e.h.Dial)
	defer proxy.Close()
	for {
		var m message
		if out.Decode(&m) != nil {
			break
		}
		if m.Verb != verbRoute {
			p.replies <- m
			continue
		}
		addr, _ := proxy.Listen(m.Text) // on failure the child's dial fails, and says so
		p.send(message{Verb: verbRoute, Text: addr})
	}
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

func (p *process) send(m message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.in.Encode(m) // a dead child shows in its replies
}

// expect gives an order, and checks the text of the error that it ends with.
func (p *process) expect(order message, want string, within time.Duration) message {
	p.send(order)
	return p.reply(order.Verb, want, within)
}

func (p *process) reply(to verb, want string, within time.Duration) (reply message) {
	var alive bool
	select {
	case reply, alive = <-p.replies:
	case <-time.After(within):
		p.e.fatalf("waited %v for a child process to answer %q", within, to)
	}
	if !alive {
		p.e.fatalf("a child process died at %q: %s", to, &p.stderr)
	}
	if reply.Text != want {
		p.e.fatalf("in a child process, %q gave the error %q, want %q", to, reply.Text, want)
	}
	return reply
}

// lock takes the subject, and returns the token.
func (p *process) lock() int64 {
	return p.expect(message{Verb: verbLock, Text: p.e.side.name}, "", p.e.recovery()).Token
}

func (p *process) kill() {
	p.e.must(p.cmd.Process.Kill(), "killing a child process")
	p.e.await(p.exited, prompt, "a killed child process to end")
}

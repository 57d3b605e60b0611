package lab

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

// A process is the lab's side of a worker: the child, and its link to each server.
type process struct {
	name    string
	cmd     *exec.Cmd
	stdin   io.Writer
	links   map[*testbed.Node]*faultnet.Proxy
	running sync.WaitGroup
}

// spawn starts this program again, as a worker.
func (t *trial) spawn(name, ledgerAddr string) *process {
	p := &process{name: name, links: map[*testbed.Node]*faultnet.Proxy{}}
	j := job{Worker: name, URL: t.setup.url(t.bed), Routes: map[string]string{}, Ledger: ledgerAddr, Name: t.name}
	for _, n := range t.everyNode() {
		p.links[n] = faultnet.New(t.bed.Dial)
		addr, err := p.links[n].Listen(n.Addr)
		t.must(err)
		j.Routes[n.Addr], j.Routes[n.Announced] = addr, addr
	}
	encoded, err := json.Marshal(j)
	t.must(err)
	self, err := os.Executable()
	t.must(err)

	p.cmd = exec.CommandContext(t.ctx, self)
	p.cmd.Env = append(os.Environ(), jobVariable+"="+string(encoded))
	// If the lab is killed, the kernel hangs up a frozen worker in a group of its own.
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var stderr bytes.Buffer
	p.cmd.Stderr = &stderr
	p.stdin, err = p.cmd.StdinPipe()
	t.must(err)
	stdout, err := p.cmd.StdoutPipe()
	t.must(err)
	if t.must(p.cmd.Start()); p.cmd.Process == nil {
		return p
	}
	p.running.Go(func() {
		for events := json.NewDecoder(stdout); ; {
			var e Event
			if events.Decode(&e) != nil {
				break
			}
			t.add(e)
		}
		if err := p.cmd.Wait(); err != nil && !t.did(p, killed)() {
			t.must(fmt.Errorf("worker %s: %w: %s", name, err, &stderr))
		}
	})
	return p
}

// advance lets the worker run up to and including s.
func (p *process) advance(s step) {
	_, _ = p.stdin.Write([]byte{byte(s)}) // a worker that has died is reported by spawn
}

func (p *process) affect(fault func(*faultnet.Proxy), nodes []*testbed.Node) {
	for _, n := range nodes {
		fault(p.links[n])
	}
}

func (p *process) stop() {
	if p.cmd.Process != nil {
		_ = p.cmd.Process.Kill() // it may have ended already
	}
	p.running.Wait()
	for _, link := range p.links {
		link.Close()
	}
}
